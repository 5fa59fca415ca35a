// A conversation is a tree of messages, so that an edit or a new reply adds a version and replaces nothing.

const TITLE_LENGTH = 80;

// randomUUID exists only on HTTPS and on loopback.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** A message as the model reads it. */
export function contentOf({ text, files = [] }) {
  const quoted = files.map((file) => `<file name=${JSON.stringify(file.name)}>\n${file.text}\n</file>`);
  return [...quoted, text].filter(Boolean).join("\n\n");
}

export class Conversation {
  id = newId();
  updated = Date.now();
  messages = []; // each has its place here as `id`, and that of the message before it as `parent`
  leaf = null; // the id of the last message that is shown
  lastLeftOut = null; // the id of a reply: it and the messages before it are no longer sent to the model
  unsent = { text: "", files: [] };
  typedAt = 0; // when `unsent` last changed

  constructor(saved = {}) {
    Object.assign(this, saved);
  }

  /** The messages that are shown: the user's and the model's in turn. */
  get path() {
    const path = [];
    for (let id = this.leaf; id !== null; id = this.messages[id].parent) path.unshift(this.messages[id]);
    return path;
  }

  get title() {
    const { text, files } = this.path[0] ?? this.unsent;
    return (text.trim() || files[0]?.name || "New chat").slice(0, TITLE_LENGTH).replace(/\s+/g, " ");
  }

  get isEmpty() {
    return !this.messages.length && !this.unsent.text && !this.unsent.files.length;
  }

  /** The place in the path of the first message that the model is sent. */
  get firstSent() {
    return this.path.findIndex((message) => message.id === this.lastLeftOut) + 1;
  }

  get canLeaveOut() {
    return this.firstSent < this.path.length - 2;
  }

  /** Half of the earlier exchanges at once, so that the prompt cache serves the next several turns. */
  leaveOutOldest() {
    const exchanges = (this.path.length - 2 - this.firstSent) / 2;
    const firstKept = this.firstSent + 2 * Math.ceil(exchanges / 2);
    this.lastLeftOut = this.path[firstKept].parent;
  }

  add(parent, fields) {
    const message = { id: this.messages.length, parent, ...fields };
    this.messages.push(message);
    this.leaf = message.id;
    this.updated = Date.now();
    return message;
  }

  versionsOf(message) {
    return this.messages.filter((other) => other.parent === message.parent);
  }

  /** Shows that version, with the newest of what followed it. */
  show(message) {
    this.leaf = message.id;
    const next = this.messages.findLast((other) => other.parent === message.id);
    if (next) this.show(next);
  }

  /** Whether this copy, from another tab, has a message that the other lacks. A reply may differ in its length. */
  hasMoreThan(other) {
    const isThere = ({ id, role, parent, text }) =>
      other.messages[id]?.parent === parent && (role !== "user" || other.messages[id].text === text);
    return !this.messages.every(isThere);
  }

  mentions(query) {
    const sought = query.toLowerCase();
    return [...this.messages, this.unsent].some((message) => contentOf(message).toLowerCase().includes(sought));
  }
}
