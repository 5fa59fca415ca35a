// Says why a reply is incomplete, and offers the ways on.

import { OVERFLOW } from "./api.js";
import { makeRoom, resume, retry } from "./generation.js";
import { chosenModel, contextSize } from "./models.js";
import { startChat } from "./routes.js";
import { labelOf, openSettings } from "./settings.js";
import { startEditing } from "./user-message.js";

const NOTES = {
  stopped: "You stopped this reply.",
  interrupted: "This reply was interrupted when its page was closed or reloaded.",
  length: "This reply reached its limit of tokens, or kept repeating itself.",
};

function context() {
  const size = contextSize(chosenModel());
  return size ? `the model's context of ${size.toLocaleString("en")} tokens` : "the model's context";
}

function outOfContext(conversation, reply) {
  if (reply.id !== conversation.leaf) return { message: "The model's context had no room for this reply." };
  const question = conversation.messages[reply.parent];
  if (conversation.canLeaveOut && !reply.error?.isAlone) {
    const actions = {
      "Leave out the oldest messages": () => makeRoom(conversation),
      "Ask in a new chat": () => startChat(question),
    };
    return { message: `This conversation has filled ${context()}.`, actions };
  }
  const cause = reply.tokens ? `This reply has filled ${context()}.` : `This message does not fit in ${context()}.`;
  const cure = reply.tokens ? "Ask for less" : "Shorten it, its files or the system prompt";
  return {
    message: `${cause} ${cure}, or start the server with a larger --ctx-size.`,
    actions: { "Edit the message": () => startEditing(conversation, question), "Try again": () => retry(conversation) },
  };
}

function repeatsAnother(conversation, reply) {
  const earlier = conversation.versionsOf(reply).filter((other) => other.id < reply.id);
  return earlier.some((other) => other.text === reply.text && other.reasoning === reply.reasoning);
}

/** A `message`, with any `actions` by their labels; or null, if all is well. */
export function endingOf(conversation, reply) {
  const { ending, error } = reply;
  if (ending === "full" || error?.code === OVERFLOW) return outOfContext(conversation, reply);
  const actions = reply.text.trim()
    ? { Continue: () => resume(conversation) }
    : { "Try again": () => retry(conversation) };
  if (error) {
    const label = labelOf(error.param);
    if (!label) return { message: error.message, actions, isFault: true };
    const message = error.message.replace(error.param, label);
    return { message, actions: { "Open settings": openSettings, ...actions }, isFault: true };
  }
  if (ending in NOTES) return { message: NOTES[ending], actions };
  if (repeatsAnother(conversation, reply)) {
    const message = "The new seed gave the same reply. A higher temperature gives more variety.";
    return { message, actions: { "Open settings": openSettings } };
  }
  return reply.text ? null : { message: "The model ended its turn without an answer." };
}
