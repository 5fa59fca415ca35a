// Saves conversations as files.

import { contentOf } from "./conversation.js";
import { VERSION } from "./storage.js";

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** The messages that are shown, for people to read. */
export function exportMarkdown(conversation) {
  const speaker = ({ role, model }) => (role === "user" ? "You" : (model ?? "Model"));
  const turns = conversation.path.map((message) => `## ${speaker(message)}\n\n${contentOf(message)}\n`);
  download(`${conversation.title}.md`, "text/markdown", [`# ${conversation.title}\n`, ...turns].join("\n"));
}

/** Everything, for programs. */
export function exportJson(conversations) {
  const file = { format: "forerun-chats", version: VERSION, conversations };
  download("forerun-chats.json", "application/json", JSON.stringify(file, null, 2));
}
