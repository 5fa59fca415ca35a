// Shows a reply's Markdown. The server parses it, and sends a tree of elements and text.

import { post } from "./api.js";
import { addCopyButton } from "./clipboard.js";
import { add } from "./dom.js";
import { connections } from "./models.js";
import { patchChildren } from "./patch.js";
import { redraw } from "./redraw.js";
import { Tinter } from "./tint.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const XHTML = "http://www.w3.org/1999/xhtml";
// Parsing shares the processor with the model, so it rests this many times as long as it took.
const REST_RATIO = 5;
const LONGEST_REST_MS = 1000;

function addCodeFrame(parent, language) {
  const frame = add(parent, "figure", "code");
  const caption = add(frame, "figcaption", "", language);
  const codeBeside = (button) => button.closest("figure").querySelector("pre").textContent.replace(/\n$/, "");
  addCopyButton(caption, "Copy code", codeBeside);
  return frame;
}

function build(parent, node, tinter) {
  const isMath = parent.namespaceURI === MATHML;
  if (typeof node === "string") return isMath ? parent.append(node) : tinter.append(parent, node);
  const { tag, attributes, children } = node;
  const element = document.createElementNS(isMath || tag === "math" ? MATHML : XHTML, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  const language = attributes["data-language"];
  tinter.skip(attributes.alttext ?? language ?? "");
  for (const child of children) build(element, child, tinter);
  (tag === "pre" ? addCodeFrame(parent, language) : parent).append(element);
}

export class MarkdownView {
  #element;
  #parsed = { text: "", nodes: [] };
  #isParsing = false;
  #failedAt = null; // the count of connections when the server last refused
  #shown = null; // the parse and the plain rest that the element has

  constructor(element) {
    this.#element = element;
  }

  /** What the server cannot parse is shown as plain text, after what it has parsed. */
  draw({ text, drafted }) {
    if (!text.startsWith(this.#parsed.text)) this.#parsed = { text: "", nodes: [] };
    const hasFailed = this.#failedAt === connections;
    if (text !== this.#parsed.text && !hasFailed && !this.#isParsing) this.#parse(text);
    const rest = hasFailed ? text.slice(this.#parsed.text.length) : "";
    if (this.#shown?.parsed === this.#parsed && this.#shown.rest === rest) return;
    const fresh = document.createElement("div");
    const tinter = new Tinter(this.#parsed.text, drafted);
    for (const node of this.#parsed.nodes) build(fresh, node, tinter);
    if (rest) add(fresh, "p", "plain", rest);
    this.#shown = patchChildren(this.#element, fresh) ? { parsed: this.#parsed, rest } : null;
  }

  async #parse(text) {
    this.#isParsing = true;
    const start = performance.now();
    try {
      const { nodes } = await post("page/markdown", text);
      this.#parsed = { text, nodes };
    } catch {
      this.#failedAt = connections;
    }
    redraw();
    const rest = Math.min(REST_RATIO * (performance.now() - start), LONGEST_REST_MS);
    await new Promise((resolve) => setTimeout(resolve, rest));
    this.#isParsing = false;
    redraw();
  }
}

document.addEventListener("selectionchange", redraw); // for changes that wait on a selection
