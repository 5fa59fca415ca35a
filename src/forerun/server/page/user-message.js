// Shows a user's message, and edits it.

import { drawFiles } from "./attachments.js";
import { addCopyButton } from "./clipboard.js";
import { byId, fromTemplate, onEnter, singleClick } from "./dom.js";
import { isWriting, send } from "./generation.js";
import { changed } from "./history.js";
import { addIconButton } from "./icons.js";
import { redrawNow } from "./redraw.js";
import { addVersionSwitch } from "./versions.js";

/** The edit is kept with its message, so it survives a reload. */
export function startEditing(conversation, message) {
  message.edit ??= { text: message.text, files: message.files };
  changed(conversation);
  redrawNow();
  document.querySelector(`[data-message="${message.id}"] textarea`).focus();
}

export function userMessageView(conversation, message) {
  const { root, files, text, editor, editedFiles, field, cancel, resend, actions } = fromTemplate("user-message");
  const canSend = () => !isWriting(conversation) && Boolean(message.edit.text.trim() || message.edit.files.length);

  function change(fields) {
    Object.assign(message.edit, fields);
    changed(conversation);
  }

  function stopEditing() {
    delete message.edit;
    changed(conversation);
    redrawNow();
    byId("message").focus();
  }

  function sendEdit() {
    if (!canSend()) return;
    send(conversation, message.parent, message.edit);
    stopEditing();
  }

  text.textContent = message.text;
  drawFiles(files, message.files);
  const drawVersions = addVersionSwitch(actions, conversation, message);
  addCopyButton(actions, "Copy message", () => message.text);
  addIconButton(actions, "pencil", "Edit", () => startEditing(conversation, message));
  field.addEventListener("input", () => change({ text: field.value }));
  field.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stopEditing());
  onEnter(field, sendEdit);
  resend.addEventListener("click", singleClick(sendEdit));
  cancel.addEventListener("click", stopEditing);

  function draw() {
    const { edit } = message;
    editor.hidden = !edit;
    files.hidden = actions.hidden = Boolean(edit);
    text.hidden = Boolean(edit) || !message.text;
    drawVersions();
    if (!edit) return;
    if (field.value !== edit.text) field.value = edit.text;
    drawFiles(editedFiles, edit.files, (rest) => change({ files: rest }));
    resend.disabled = !canSend();
  }

  return { root, draw };
}
