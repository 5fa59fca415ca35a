// The field in which a message is written, with its files, and the buttons that send and stop.

import { drawFiles, readAttachment } from "./attachments.js";
import { byId, onEnter, singleClick } from "./dom.js";
import { isWriting, send, stop } from "./generation.js";
import { changed, current } from "./history.js";
import { onRedraw, redrawNow } from "./redraw.js";

const field = byId("message");
let filesBeingRead = 0;

function change(conversation, fields) {
  Object.assign(conversation.unsent, fields);
  conversation.typedAt = Date.now();
  changed(conversation);
}

function canSend() {
  const { text, files } = current.unsent;
  return !isWriting(current) && !filesBeingRead && Boolean(text.trim() || files.length);
}

function sendUnsent() {
  field.focus();
  if (!canSend()) return;
  send(current, current.leaf, current.unsent);
  change(current, { text: "", files: [] });
  byId("file-problem").textContent = "";
  redrawNow();
}

function stopReply() {
  field.focus();
  stop(current);
}

async function attach(files) {
  const conversation = current; // another may be opened meanwhile
  const problems = [];
  filesBeingRead += files.length;
  field.focus();
  for (const file of files) {
    try {
      const attachment = await readAttachment(file);
      change(conversation, { files: [...conversation.unsent.files, attachment] });
    } catch (error) {
      problems.push(error.message);
    }
    filesBeingRead -= 1;
  }
  byId("file-problem").textContent = problems.join(" ");
  redrawNow();
}

onRedraw(() => {
  if (field.value !== current.unsent.text) field.value = current.unsent.text;
  drawFiles(byId("files"), current.unsent.files, (files) => change(current, { files }));
  byId("send").disabled = !canSend();
  byId("send").hidden = isWriting(current);
  byId("stop").hidden = !isWriting(current);
});

field.addEventListener("input", () => change(current, { text: field.value }));
onEnter(field, sendUnsent);
byId("send").addEventListener("click", singleClick(sendUnsent));
byId("stop").addEventListener("click", singleClick(stopReply));
document.addEventListener("keydown", (event) => {
  const isForAnother = event.isComposing || event.target.closest("dialog, .editor, #search");
  const isCovered = byId("chat").hidden || byId("sidebar").matches(":popover-open");
  if (event.key === "Escape" && !isForAnother && !isCovered) stop(current);
});

byId("attach").addEventListener("click", () => byId("picker").click());
byId("picker").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // so that the same file can be chosen again
});
byId("chat").addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
byId("chat").addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
