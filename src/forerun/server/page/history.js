// All conversations, which of them is open, and their saving.

import { Conversation } from "./conversation.js";
import { redraw } from "./redraw.js";
import { load, namesStartingWith, onSaveInAnotherTab, save } from "./storage.js";

const RECORD = "chat.";
const SAVE_DELAY_MS = 400;
const conversations = new Map();
const unsaved = new Set();
let timer = null;

export let current = new Conversation();

export function allConversations() {
  return [...conversations.values()].filter((each) => !each.isEmpty).sort((a, b) => b.updated - a.updated);
}

export function open(id) {
  current = conversations.get(id) ?? new Conversation(id ? { id } : {});
  conversations.set(current.id, current);
}

function saveNow() {
  clearTimeout(timer);
  timer = null;
  for (const conversation of unsaved) {
    const isKept = conversations.has(conversation.id) && !conversation.isEmpty;
    if (save(RECORD + conversation.id, isKept ? conversation : null)) unsaved.delete(conversation);
  }
}

export function changed(conversation) {
  unsaved.add(conversation);
  timer ??= setTimeout(saveNow, SAVE_DELAY_MS);
  redraw();
}

export function remove(conversation) {
  conversations.delete(conversation.id);
  save(RECORD + conversation.id, null); // at once, to make room for those that wait
  changed(conversation);
}

export function restore(conversation) {
  conversations.set(conversation.id, conversation);
  changed(conversation);
}

function read(name) {
  const id = name.slice(RECORD.length);
  const saved = load(name);
  if (Array.isArray(saved?.messages)) conversations.set(id, new Conversation(saved));
  else conversations.delete(id);
}

/** Takes in what other tabs save, but for a conversation that has newer changes here. */
export function followOtherTabs(isBusy) {
  onSaveInAnotherTab((name) => {
    if (!name.startsWith(RECORD)) return;
    const known = conversations.get(name.slice(RECORD.length));
    if (unsaved.has(known) || isBusy(known)) return;
    read(name);
    open(current.id);
    redraw();
  });
}

addEventListener("pagehide", saveNow);
document.addEventListener("visibilitychange", saveNow); // a phone may end a hidden page without notice
namesStartingWith(RECORD).forEach(read);
