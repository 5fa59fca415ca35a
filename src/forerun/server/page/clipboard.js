// Buttons that copy.

import { addIconButton, icon } from "./icons.js";

const CONFIRMATION_MS = 1500;

/** navigator.clipboard exists only on HTTPS and on loopback, and a phone reaches the server by neither. */
function copy(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const worked = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return worked ? Promise.resolve() : navigator.clipboard.writeText(text);
}

/** `readText` is given the button. */
export function addCopyButton(parent, label, readText) {
  const button = addIconButton(parent, "copy", label, async () => {
    await copy(readText(button));
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), CONFIRMATION_MS);
  });
  return button;
}
