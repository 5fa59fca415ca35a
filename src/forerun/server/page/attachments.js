// Text files that go with a message.

import { post } from "./api.js";
import { add, singleClick } from "./dom.js";
import { addIconButton, icon } from "./icons.js";

const MAX_BYTES = 2 ** 20; // the server's limit: one byte more is enough for it to refuse

export async function readAttachment(file) {
  const bytes = await file.slice(0, MAX_BYTES + 1).arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. Attach a text file, not a folder.`);
  });
  const { text } = await post(`page/attachment?name=${encodeURIComponent(file.name)}`, bytes);
  if (!text.trim()) throw new Error(`${file.name} is empty.`);
  return { name: file.name, text };
}

const drawn = new WeakMap(); // from an element to the list of files that it shows

/** With `onChange`, each file can be removed, and that is given the rest. */
export function drawFiles(parent, files, onChange) {
  if (drawn.get(parent) === files) return;
  drawn.set(parent, files);
  parent.replaceChildren();
  for (const file of files) {
    const chip = add(parent, "span", "file");
    const lines = file.text.trimEnd().split("\n").length;
    chip.append(icon("file"));
    add(chip, "span", "name", file.name);
    add(chip, "span", "note", lines === 1 ? "1 line" : `${lines.toLocaleString("en")} lines`);
    const remove = () => onChange(files.filter((other) => other !== file));
    if (onChange) addIconButton(chip, "close", `Remove ${file.name}`, singleClick(remove));
  }
}
