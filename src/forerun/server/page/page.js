import "./chat.js";
import { byId, call, settings, showSettings } from "./common.js";
import "./decide.js";

const tabs = document.querySelectorAll("[role=tab]");

function showTab(name) {
  for (const tab of tabs) tab.setAttribute("aria-selected", tab.value === name);
  for (const part of document.querySelectorAll("[data-tab]")) part.hidden = part.dataset.tab !== name;
  byId("error").textContent = "";
}

async function showModel() {
  try {
    const { data } = await (await call("v1/models")).json();
    const chats = data.filter((model) => model.kind === "chat");
    byId("model").replaceChildren(...(chats.length ? chats : data).map((model) => new Option(model.id)));
    byId("error").textContent = "";
  } catch (error) {
    byId("error").textContent = error.message;
  }
}

for (const tab of tabs) tab.addEventListener("click", () => showTab(tab.value));
byId("toggle").addEventListener("click", () => showSettings(byId("settings").hidden));
settings.key.addEventListener("change", showModel);
showModel();
