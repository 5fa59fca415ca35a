// What the page keeps in the browser. The format's version is in each key, so another version's records stay untouched.

import { byId } from "./dom.js";

export const VERSION = 1;
const PREFIX = `forerun.v${VERSION}.`;
const unsaved = new Set();

/** A browser may refuse storage altogether, and a record may be damaged. */
function attempt(read) {
  try {
    return read();
  } catch {
    return null;
  }
}

export const load = (name, area = "localStorage") => attempt(() => JSON.parse(window[area].getItem(PREFIX + name)));

export function namesStartingWith(start) {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  return keys.filter((key) => key.startsWith(PREFIX + start)).map((key) => key.slice(PREFIX.length));
}

/** Null removes the record. Tells whether it worked. */
export function save(name, value, area = "localStorage") {
  try {
    if (value === null) window[area].removeItem(PREFIX + name);
    else window[area].setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
  byId("storage-problem").textContent = unsaved.size
    ? "The browser's storage is full or switched off, so new changes will not survive a reload. " +
      "Export your chats, then delete some."
    : "";
  return !unsaved.has(name);
}

export function onSaveInAnotherTab(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}
