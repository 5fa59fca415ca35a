// Makes elements. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

export function add(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

/** A copy of a template's element as `root`, and its parts under the names in their `data-part`. */
export function fromTemplate(id) {
  const root = document.importNode(byId(id).content.firstElementChild, true);
  const parts = [...root.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]);
  return { root, ...Object.fromEntries(parts) };
}

/** Writing the same text again would drop a selection in it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** For a button that gives way to another, on which the second half of a double click would land. */
export function singleClick(action) {
  return (event) => {
    event.preventDefault();
    if (event.detail < 2) action(event);
  };
}

export function onEnter(textarea, action) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    action();
  });
}
