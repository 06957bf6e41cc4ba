// Requests to `tidelog http`, and the token that they carry.

import { queryOf } from "./view.js";

const PATIENCE_MS = 30000;

export class Refusal extends Error {
  constructor(message, retryable) {
    super(message);
    this.retryable = retryable;
  }
}

// Fires "refused" when the service does not take the token that is in use, or the lack of one.
export const access = new EventTarget();

// The service takes only these, and a browser will not put most others in a header.
export const strayCharacter = (text) => /[^ -~]/u.exec(text)?.[0];

let token = withStorage((storage) => storage.getItem("token")) ?? "";
if (strayCharacter(token)) setToken("");

export const hasToken = () => token !== "";

export function setToken(text) {
  token = text;
  withStorage((storage) => (text ? storage.setItem("token", text) : storage.removeItem("token")));
}

// Where a browser forbids storage, the token lasts until the page is loaded again.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export async function getText(path, fields, signal) {
  const sent = token;
  let reply, text;
  try {
    reply = await fetch(`${path}?${queryOf(fields)}`, {
      signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]),
      headers: sent ? { Authorization: `Bearer ${sent}` } : {},
    });
    text = await reply.text();
  } catch {
    throw new Refusal("The HTTP service does not answer.", true);
  }
  if (reply.status === 401 && sent === token) access.dispatchEvent(new Event("refused"));
  signal.throwIfAborted();
  if (reply.ok) return text;
  if (reply.headers.get("Content-Type") !== "application/json") {
    throw new Refusal(`The HTTP service does not answer: status ${reply.status}.`, true);
  }
  const { message, retryable } = JSON.parse(text);
  throw new Refusal(message, retryable);
}

export const get = async (path, fields, signal) => JSON.parse(await getText(path, fields, signal));
