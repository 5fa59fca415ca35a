// Shows a model's reply: its reasoning, its text, how it ended, and who wrote it.

import { addCopyButton } from "./clipboard.js";
import { add, byId, fromTemplate, setText, singleClick } from "./dom.js";
import { endingOf } from "./endings.js";
import { isWriting, regenerate } from "./generation.js";
import { addIconButton } from "./icons.js";
import { MarkdownView } from "./markdown.js";
import { patchChildren } from "./patch.js";
import { addVersionSwitch } from "./versions.js";

function statisticsOf({ model, rate, tokens, accepted, seed }) {
  const parts = [
    model,
    rate > 0 && `${rate.toFixed(1)} tokens/s`,
    `${tokens} ${tokens === 1 ? "token" : "tokens"}, ${accepted} from drafts`,
    seed !== undefined && `seed ${seed}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Its button is about to go, so the focus returns to the message field first. */
function leavingAction(action) {
  return singleClick(() => {
    byId("message").focus();
    action();
  });
}

function drawEnding(element, ending, isLast) {
  const actions = Object.entries((isLast && ending?.actions) || {});
  const words = [ending?.message ?? "", ...actions.map(([label]) => label)].join("");
  if (element.textContent === words) return;
  element.replaceChildren();
  if (!ending) return;
  const notice = add(element, "div", ending.isFault ? "notice fault" : "notice");
  add(notice, "p", "", ending.message);
  for (const [label, action] of actions) {
    add(notice, "button", "", label).addEventListener("click", leavingAction(action));
  }
}

export function replyView(conversation, reply) {
  const { root, thinking, summary, reasoning, text, ending, actions, statistics } = fromTemplate("reply");
  const markdown = new MarkdownView(text);
  const drawVersions = addVersionSwitch(actions, conversation, reply);
  const again = () => isWriting(conversation) || regenerate(conversation, reply);
  const copyButton = addCopyButton(actions, "Copy reply", () => reply.text);
  const regenerateButton = addIconButton(actions, "redo", "Regenerate", leavingAction(again));
  let wasThinking = false;

  /** It opens while the model thinks and closes for the answer, unless the reader is selecting in it. */
  function drawReasoning(isThinking) {
    const isInUse = !getSelection().isCollapsed && getSelection().containsNode(reasoning, true);
    if (isThinking !== wasThinking && !isInUse) thinking.open = isThinking;
    wasThinking = isThinking;
    thinking.hidden = !reply.reasoning.trim();
    setText(summary, isThinking ? "Thinking…" : "Reasoning");
    patchChildren(reasoning, Object.assign(document.createElement("div"), { textContent: reply.reasoning.trim() }));
  }

  function draw() {
    const isLast = reply.id === conversation.leaf;
    const isBusy = isLast && isWriting(conversation);
    root.ariaBusy = isBusy;
    drawReasoning(isBusy && !reply.text);
    markdown.draw(reply);
    drawEnding(ending, isBusy ? null : endingOf(conversation, reply), isLast);
    drawVersions();
    copyButton.hidden = !reply.text;
    regenerateButton.hidden = !reply.tokens;
    regenerateButton.disabled = isWriting(conversation);
    const waiting = isBusy ? "Reading…" : "";
    setText(statistics, reply.tokens ? statisticsOf(reply) : waiting);
  }

  return { root, draw };
}
