// Calls the server.

import { load, save } from "./storage.js";

export const UNREACHABLE = "unreachable";
export const BAD_KEY = "invalid_api_key";
export const OVERFLOW = "context_length_exceeded";

// The key ends with the tab, since any later program on this port could read lasting storage.
let key = load("key", "sessionStorage") ?? "";

export function useKey(given) {
  key = given.trim();
  save("key", key, "sessionStorage");
}

export class ApiError extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

function keyError() {
  const message = key
    ? "The server refused this API key. Check it against the server's --api-key."
    : "This server needs an API key.";
  return new ApiError({ message, code: BAD_KEY });
}

function failWith(message) {
  return () => {
    throw new ApiError({ message, code: UNREACHABLE });
  };
}

async function call(path, request) {
  if (/[^ -~]/.test(key)) throw keyError(); // no header can hold it
  const unreachable = failWith("The server does not answer. Check that it is still running.");
  const response = await fetch(path, { ...request, headers: { Authorization: `Bearer ${key}` } }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) throw keyError();
  const body = await response.json().catch(() => null); // a proxy answers in its own way
  throw new ApiError(body?.error ?? { message: `The server answered with status ${response.status}.` });
}

export const get = async (path) => (await call(path)).json();
export const post = async (path, body, signal) => (await call(path, { method: "POST", body, signal })).json();

/** The events of a streamed reply. A stream that breaks off throws. */
export async function* stream(path, body, signal) {
  const lost = failWith("The connection to the server was lost, so this reply is incomplete.");
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(lost);
    if (done) lost();
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((each) => each.startsWith("data: "))) {
      const data = block.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error);
      yield event;
    }
  }
}
