// Shows the open conversation, and follows its end unless the reader has scrolled up.

import { add, byId } from "./dom.js";
import { isWriting } from "./generation.js";
import { changed, current } from "./history.js";
import { onRedraw } from "./redraw.js";
import { replyView } from "./reply.js";
import { userMessageView } from "./user-message.js";

const NEAR_END_PX = 40;
const scroller = byId("scroller");
const turns = byId("turns");
const views = new WeakMap();
let isFollowing = true;
let lastTop = 0;
let shown = { id: null, count: 0 };

const boundary = Object.assign(document.createElement("div"), { className: "boundary note" });
add(boundary, "span", "", "The model no longer sees the messages above.");
add(boundary, "button", "quiet", "Include them").addEventListener("click", () => {
  current.lastLeftOut = null;
  changed(current);
  byId("message").focus();
});

function viewOf(message) {
  if (!views.has(message)) {
    const view = (message.role === "user" ? userMessageView : replyView)(current, message);
    view.root.dataset.message = message.id;
    views.set(message, view);
  }
  return views.get(message);
}

/** Elements that stay are not moved, which would drop the focus and the selection. */
function arrange(wanted) {
  for (const element of [...turns.children]) if (!wanted.includes(element)) element.remove();
  for (const [place, element] of wanted.entries()) {
    if (turns.children[place] !== element) turns.insertBefore(element, turns.children[place] ?? null);
  }
}

function follow() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
}

onRedraw(() => {
  const path = current.path.map(viewOf);
  const elements = path.map((view) => view.root);
  if (current.firstSent) elements.splice(current.firstSent, 0, boundary);
  arrange(elements);
  for (const view of path) view.draw();
  boundary.lastChild.disabled = isWriting(current);
  if (shown.id !== current.id || shown.count !== current.messages.length) {
    isFollowing = true;
    follow();
  }
  shown = { id: current.id, count: current.messages.length };
  document.title = path.length ? `${current.title} · Forerun` : "Forerun";
});

scroller.addEventListener("scroll", () => {
  const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  if (isNearEnd || scroller.scrollTop < lastTop) isFollowing = isNearEnd;
  lastTop = scroller.scrollTop;
});
// Text must not move away under the pointer that selects it, or the reasoning that it opens.
turns.addEventListener("pointerdown", () => (isFollowing = false));
turns.addEventListener("pointerup", ({ target }) => {
  const isReading = !getSelection().isCollapsed || target.closest("summary");
  if (!isReading) isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
});
const resizes = new ResizeObserver(follow);
resizes.observe(turns);
resizes.observe(scroller);
