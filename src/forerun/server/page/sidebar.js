// The list of conversations: search, export, delete and undo.

import { add, byId, setText, singleClick } from "./dom.js";
import { exportJson, exportMarkdown } from "./exports.js";
import { stop } from "./generation.js";
import { allConversations, current, open, remove, restore } from "./history.js";
import { addIconButton } from "./icons.js";
import { onRedraw, redrawNow } from "./redraw.js";
import { followAddress, isDeciding, showChat, startChat } from "./routes.js";

const deleted = []; // the newest is last
const rows = new WeakMap();

function deleteConversation(conversation) {
  stop(conversation);
  remove(conversation);
  deleted.push(conversation);
  if (conversation === current) {
    open();
    if (!isDeciding()) history.replaceState(null, "", `#${current.id}`);
  }
  followAddress();
  byId("undo").focus();
}

function undo() {
  const conversation = deleted.pop();
  restore(conversation);
  followAddress();
  if (!deleted.length) (rows.get(conversation)?.firstChild ?? byId("search")).focus();
}

function newRow(conversation) {
  const row = document.createElement("li");
  const link = Object.assign(add(row, "a"), { href: `#${conversation.id}`, dir: "auto" });
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // for another tab or window
    event.preventDefault();
    showChat(conversation.id);
  });
  addIconButton(row, "download", "Export as Markdown", () => exportMarkdown(conversation));
  addIconButton(row, "trash", "Delete", singleClick(() => deleteConversation(conversation)));
  return row;
}

function rowOf(conversation) {
  if (!rows.has(conversation)) rows.set(conversation, newRow(conversation));
  const row = rows.get(conversation);
  setText(row.firstChild, conversation.title);
  row.firstChild.ariaCurrent = conversation === current && !isDeciding() ? "page" : null;
  return row;
}

onRedraw(() => {
  const list = byId("chats");
  const query = byId("search").value.trim();
  const all = allConversations();
  const wanted = all.filter((conversation) => !query || conversation.mentions(query)).map(rowOf);
  const isSame = wanted.length === list.children.length && wanted.every((row, place) => row === list.children[place]);
  if (!isSame) list.replaceChildren(...wanted);
  byId("no-chats").hidden = wanted.length > 0;
  setText(byId("no-chats"), query ? "No chat mentions that." : "Your chats will be listed here.");
  byId("export-all").hidden = !all.length;
  byId("deleted").hidden = !deleted.length;
  setText(byId("deleted").firstChild, deleted.length ? `Deleted “${deleted.at(-1).title}”` : "");
});

byId("new-chat").addEventListener("click", () => startChat());
byId("search").addEventListener("input", redrawNow);
byId("undo").addEventListener("click", undo);
byId("export-all").addEventListener("click", () => exportJson(allConversations()));
