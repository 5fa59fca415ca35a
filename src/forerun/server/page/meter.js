// Shows how much of the model's context the conversation takes.

import { byId, setText } from "./dom.js";
import { current } from "./history.js";
import { chosenModel, contextSize } from "./models.js";
import { onRedraw } from "./redraw.js";

const NEARLY_FULL = 0.85;

/** The server counts at the end of a reply. Of one that has not ended, only its own tokens are known. */
function tokensUsed(conversation) {
  const sent = conversation.path.slice(conversation.firstSent);
  return sent.reduce((used, message) => message.contextUsed ?? used + (message.tokens ?? 0), 0);
}

onRedraw(() => {
  const [meter, caption] = byId("context").children;
  const size = contextSize(chosenModel());
  const used = tokensUsed(current);
  byId("context").hidden = !size || !used;
  if (!size) return;
  Object.assign(meter, { max: size, high: NEARLY_FULL * size, optimum: 0, value: used });
  const bound = current.path.at(-1)?.contextUsed ? "" : "Over ";
  setText(caption, `${bound}${used.toLocaleString("en")} of ${size.toLocaleString("en")} tokens`);
});
