// Steps between the versions of a message.

import { add, setText } from "./dom.js";
import { isWriting } from "./generation.js";
import { changed } from "./history.js";
import { addIconButton } from "./icons.js";
import { redrawNow } from "./redraw.js";

/** Gives the function that keeps it up to date. */
export function addVersionSwitch(parent, conversation, message) {
  const group = add(parent, "span", "versions note");

  function step(offset) {
    const versions = conversation.versionsOf(message);
    const version = versions[versions.indexOf(message) + offset];
    conversation.show(version);
    changed(conversation);
    redrawNow();
    // That version has a switch of its own, which takes the focus over.
    const buttons = document.querySelectorAll(`[data-message="${version.id}"] .versions button:enabled`);
    buttons[offset < 0 ? 0 : buttons.length - 1].focus();
  }

  const previous = addIconButton(group, "left", "Previous version", () => step(-1));
  const counter = add(group, "span");
  const next = addIconButton(group, "right", "Next version", () => step(1));
  return () => {
    const versions = conversation.versionsOf(message);
    group.hidden = versions.length < 2;
    setText(counter, `${versions.indexOf(message) + 1} / ${versions.length}`);
    previous.disabled = isWriting(conversation) || message === versions[0];
    next.disabled = isWriting(conversation) || message === versions.at(-1);
  };
}
