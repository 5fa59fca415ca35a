// The settings of chats.

import { get } from "./api.js";
import { byId } from "./dom.js";
import { chosenModel } from "./models.js";
import { load, onSaveInAnotherTab, save } from "./storage.js";

const form = byId("settings");
const fields = form.elements;

export const systemPrompt = () => fields.system.value;

/** The page's name for a field of a request, if it is a setting. */
export const labelOf = (param) => fields.namedItem(param ?? "")?.labels[0].firstChild.data.trim();

export function requestOptions() {
  const numbers = [...fields].filter((field) => field.type === "number" && field.value !== "");
  const options = Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber]));
  if (fields.thinking.value) options.enable_thinking = fields.thinking.value === "on";
  if (fields.drafting.value === "off") options.spec_type = "none";
  return options;
}

async function showDefaults() {
  const props = await get(`props?model=${encodeURIComponent(chosenModel() ?? "")}`).catch(() => null);
  const defaults = props?.default_generation_settings.params ?? {};
  for (const name of ["temperature", "top_k", "top_p", "min_p"]) fields[name].placeholder = defaults[name] ?? "";
}

export function openSettings() {
  byId("settings-dialog").showModal();
  showDefaults();
}

function applyTint() {
  byId("turns").classList.toggle("untinted", fields.drafting.value === "plain");
}

function restore() {
  const saved = load("settings") ?? {};
  for (const field of fields) field.value = saved[field.name] ?? "";
  applyTint();
}

form.addEventListener("input", () => {
  save("settings", Object.fromEntries(new FormData(form)));
  applyTint();
});
byId("open-settings").addEventListener("click", openSettings);
onSaveInAnotherTab((name) => name === "settings" && restore());
restore();
