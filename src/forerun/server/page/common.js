export const byId = (id) => document.getElementById(id);
export const settings = byId("settings").elements;

export function add(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

export function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("toggle").setAttribute("aria-expanded", shown);
}

export async function call(path, request = {}) {
  if (/[^ -~]/.test(settings.key.value)) throw new Error("The API key has a character that is not ASCII.");
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${settings.key.value}` };
  const model = encodeURIComponent(byId("model").value);
  const response = await fetch(model ? `${path}?model=${model}` : path, { headers, ...request }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Is it still running?");
  });
  if (response.status === 401) {
    showSettings(true);
    settings.key.focus();
    throw new Error("This server needs its API key. Enter it in the settings.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}
