// The address says what is shown: #decide, or # and the id of a conversation.

import { byId } from "./dom.js";
import { changed, current, open } from "./history.js";
import { redrawNow } from "./redraw.js";

export const isDeciding = () => location.hash === "#decide";

export function followAddress() {
  open(isDeciding() ? current.id : location.hash.slice(1));
  if (!location.hash) history.replaceState(null, "", `#${current.id}`);
  byId("to-chat").hash = current.id;
  byId("to-chat").ariaCurrent = isDeciding() ? null : "page";
  byId("to-decide").ariaCurrent = isDeciding() ? "page" : null;
  byId("decide").hidden = !isDeciding();
  byId("chat").hidden = byId("open-settings").hidden = isDeciding();
  redrawNow();
}

export function showChat(id) {
  if (location.hash !== `#${id}`) history.pushState(null, "", `#${id}`);
  followAddress();
  byId("sidebar").hidePopover();
  byId("message").focus();
}

/** The new chat may start with a message, ready to send. */
export function startChat(message) {
  open();
  if (message) {
    current.unsent = { text: message.text, files: [...message.files] };
    changed(current);
  }
  showChat(current.id);
}

addEventListener("hashchange", followAddress);
