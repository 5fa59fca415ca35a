// Tints the text that came from accepted drafts.

import { add } from "./dom.js";

const REACH = 2000; // characters of markup that may lie between two pieces of text

/** Markdown parsers do not say where inline text came from. So each piece is sought in the source, after the last. */
export class Tinter {
  #source;
  #isDrafted;
  #position = 0;

  constructor(source, draftedRanges) {
    this.#source = source;
    this.#isDrafted = new Uint8Array(source.length);
    for (const [start, end] of draftedRanges) this.#isDrafted.fill(1, start, end);
  }

  /** Moves past `text`, and gives its place in the source, or -1. */
  skip(text) {
    const offset = this.#source.slice(this.#position, this.#position + REACH + text.length).indexOf(text);
    if (offset < 0) return -1;
    const start = this.#position + offset;
    this.#position = start + text.length;
    return start;
  }

  append(parent, text) {
    // Line by line, since the parser strips the indentation of code.
    for (const line of text.split(/(?<=\n)/)) {
      const start = this.skip(line);
      if (start < 0) parent.append(line);
      else this.#appendRuns(parent, start, start + line.length);
    }
  }

  #appendRuns(parent, start, end) {
    let runStart = start;
    for (let place = start + 1; place <= end; place++) {
      if (place < end && this.#isDrafted[place] === this.#isDrafted[runStart]) continue;
      const run = this.#source.slice(runStart, place);
      if (this.#isDrafted[runStart]) add(parent, "span", "drafted", run);
      else parent.append(run);
      runStart = place;
    }
  }
}
