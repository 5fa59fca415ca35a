// All conversations, which of them is open, and their saving.

import { Conversation, newId } from "./conversation.js";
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
  const saved = load(name);
  return Array.isArray(saved?.messages) ? new Conversation(saved) : null;
}

/** Two tabs have each gone on with one chat, so this tab's becomes a chat of its own. */
function splitOff(conversation) {
  const isShown = location.hash === `#${conversation.id}`;
  conversation.id = newId();
  restore(conversation);
  if (isShown) location.replace(`#${conversation.id}`);
}

/** A conversation that has newer changes here stays. The text that was typed last is kept, from either tab. */
function takeIn(id, theirs, isBusy) {
  const ours = conversations.get(id);
  const hasNews = unsaved.has(ours) || isBusy(ours);
  if (!theirs) {
    if (!hasNews) conversations.delete(id);
    return;
  }
  if (ours) {
    const { unsent, typedAt } = ours.typedAt > theirs.typedAt ? ours : theirs;
    for (const copy of [ours, theirs]) Object.assign(copy, { unsent: structuredClone(unsent), typedAt });
  }
  if (hasNews && !theirs.hasMoreThan(ours)) return;
  if (hasNews) splitOff(ours);
  conversations.set(id, theirs);
}

export function followOtherTabs(isBusy) {
  onSaveInAnotherTab((name) => {
    if (!name.startsWith(RECORD)) return;
    takeIn(name.slice(RECORD.length), read(name), isBusy);
    open(current.id);
    redraw();
  });
}

addEventListener("pagehide", saveNow);
document.addEventListener("visibilitychange", saveNow); // a phone may end a hidden page without notice
for (const saved of namesStartingWith(RECORD).map(read).filter(Boolean)) conversations.set(saved.id, saved);
