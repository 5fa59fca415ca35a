// The server's models, and the banner that says why they cannot be listed.

import { BAD_KEY, get, useKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { redraw } from "./redraw.js";
import { load, save } from "./storage.js";

const picker = byId("model");
let models = [];

/** Counts the times that the server came within reach, after which views ask again for what they lack. */
export let connections = 0;
export const chosenModel = () => picker.value || undefined;
export const contextSize = (name) => models.find((model) => model.id === name)?.max_model_len;

function showProblem(message, code) {
  if (!message && !byId("access").hidden) connections += 1;
  byId("access").hidden = !message;
  byId("key").hidden = code !== BAD_KEY;
  setText(byId("access-problem"), message);
}

/** Without its publisher if that leaves no doubt, since a phone has room for little. */
function shortName(name, names) {
  const lastPart = (each) => each.split("/").at(-1);
  return names.filter((other) => lastPart(other) === lastPart(name)).length > 1 ? name : lastPart(name);
}

function listModels() {
  const names = models.map((model) => model.id);
  if (names.join("\n") === [...picker.options].map((option) => option.value).join("\n")) return;
  const wanted = load("model");
  picker.replaceChildren(...names.map((name) => new Option(shortName(name, names), name, false, name === wanted)));
}

export async function refreshModels() {
  try {
    models = (await get("v1/models")).data.filter((model) => model.kind === "chat");
    listModels();
    showProblem(models.length ? "" : "This server has no model that can chat. Get one with “forerun pull”.");
  } catch (error) {
    showProblem(error.message, error.code);
  }
  redraw();
}

byId("access").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!byId("key").hidden) useKey(byId("key").value);
  await refreshModels();
  if (byId("access").hidden) byId(byId("chat").hidden ? "state" : "message").focus();
});
picker.addEventListener("change", () => {
  save("model", picker.value);
  redraw();
});
addEventListener("focus", refreshModels); // the user may be back from starting the server or pulling a model
