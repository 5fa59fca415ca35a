// Asks the model for replies, and records how each ended.

import { OVERFLOW, stream } from "./api.js";
import { contentOf } from "./conversation.js";
import { changed } from "./history.js";
import { chosenModel, contextSize, refreshModels } from "./models.js";
import { requestOptions, systemPrompt } from "./settings.js";

const running = new Map(); // from a conversation to the AbortController of its reply

export const isWriting = (conversation) => running.has(conversation);
export const stop = (conversation) => running.get(conversation)?.abort("stopped");

function blankReply() {
  return { role: "assistant", text: "", reasoning: "", drafted: [], tokens: 0, accepted: 0 };
}

function requestBody(conversation, reply) {
  const sent = conversation.path.slice(conversation.firstSent);
  const messages = sent.map((message) => ({ role: message.role, content: contentOf(message) }));
  return JSON.stringify({
    model: chosenModel(),
    messages: [{ role: "system", content: systemPrompt() }, ...messages].filter(({ content }) => content.trim()),
    continue_final_message: Boolean(reply.text.trim()),
    ...requestOptions(),
    seed: reply.seed,
    stream: true,
    stream_options: { include_usage: true },
    show_drafts: true,
  });
}

function takeChoice(reply, { delta, run, finish_reason: reason }) {
  const start = reply.text.length;
  reply.text += delta.content ?? "";
  reply.reasoning += delta.reasoning_content ?? "";
  reply.tokens += run?.tokens ?? 0;
  if (run?.drafted) reply.accepted += run.tokens;
  if (run?.drafted && delta.content) reply.drafted.push([start, reply.text.length]);
  if (reason) reply.ending = reason;
}

async function receive(conversation, reply, signal) {
  let first = null;
  for await (const event of stream("v1/chat/completions", requestBody(conversation, reply), signal)) {
    for (const choice of event.choices) takeChoice(reply, choice);
    first ??= { time: performance.now(), tokens: reply.tokens };
    const seconds = (performance.now() - first.time) / 1000;
    reply.rate = event.timings?.predicted_per_second ?? (seconds && (reply.tokens - first.tokens) / seconds);
    reply.model = event.model;
    reply.contextUsed = event.usage?.total_tokens;
    changed(conversation);
  }
}

/** Writes the conversation's last reply, going on from the text that it has. */
export async function resume(conversation) {
  if (isWriting(conversation)) return;
  const reply = conversation.path.at(-1);
  const controller = new AbortController();
  if (!reply.text.trim()) Object.assign(reply, blankReply());
  // This is what stays in storage if the page goes away.
  Object.assign(reply, { ending: "interrupted", error: undefined });
  running.set(conversation, controller);
  changed(conversation);
  try {
    await receive(conversation, reply, controller.signal);
  } catch ({ message, code, param }) {
    if (controller.signal.aborted) reply.ending = controller.signal.reason;
    else Object.assign(reply, { ending: "error", error: { message, code, param } });
  }
  const listed = refreshModels(); // a model's real context is known once it is loaded
  if (reply.ending === "length") {
    await listed;
    if (reply.contextUsed >= contextSize(reply.model)) reply.ending = "full";
  }
  running.delete(conversation);
  changed(conversation);
}

/** `parent` is the id of the message that the new one follows. */
export function send(conversation, parent, { text, files }) {
  const question = conversation.add(parent, { role: "user", text, files });
  conversation.add(question.id, { ...blankReply(), seed: requestOptions().seed });
  resume(conversation);
}

export function regenerate(conversation, reply) {
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  conversation.add(reply.parent, { ...blankReply(), seed });
  resume(conversation);
}

/** Tries a reply that never began again, with the settings as they are now. */
export function retry(conversation) {
  const reply = conversation.path.at(-1);
  if (conversation.versionsOf(reply).length === 1) reply.seed = requestOptions().seed;
  resume(conversation);
}

/** Leaves out the oldest messages until the rest fits. If nothing helps, none is left out. */
export async function makeRoom(conversation) {
  const before = conversation.lastLeftOut;
  const reply = conversation.path.at(-1);
  while (conversation.canLeaveOut) {
    conversation.leaveOutOldest();
    await resume(conversation);
    if (reply.error?.code !== OVERFLOW) return;
  }
  conversation.lastLeftOut = before;
  reply.error.isAlone = true;
  changed(conversation);
}

// A browser breaks off requests as it leaves a page, which would read as a lost server.
addEventListener("beforeunload", () => running.forEach((controller) => controller.abort("interrupted")));
