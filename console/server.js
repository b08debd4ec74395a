// Requests to the server, with the API key. Routes are relative, so that the console works under a proxy's prefix.

const KEY_ITEM = "sluice-api-key";

/** A refusal, in the server's own words. */
export class ServerError extends Error {
  /**
   * @param {string} message
   * @param {number} status
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let key = "";
try {
  key = sessionStorage.getItem(KEY_ITEM) ?? "";
} catch {
  // A browser that blocks storage asks for the key after each reload.
}

/** @param {string} value */
export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY_ITEM, value);
  } catch {
    // As above.
  }
}

/**
 * @param {string} route
 * @param {object | undefined} body JSON or a form; without one, the request is a GET
 * @param {AbortSignal} [signal]
 */
async function send(route, body, signal) {
  const headers = new Headers();
  // A header's characters are its bytes. x-api-key leaves Authorization to a proxy that asks for a password.
  if (key) headers.set("x-api-key", String.fromCharCode(...new TextEncoder().encode(key)));
  const isJson = body && !(body instanceof FormData);
  if (isJson) headers.set("Content-Type", "application/json");
  const content = isJson ? JSON.stringify(body) : body;
  const response = await fetch(route, { method: body ? "POST" : "GET", headers, body: content, signal });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new ServerError(refusal?.message ?? `The answer had status ${response.status}.`, response.status);
}

/**
 * @param {string} route
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 * @returns {Promise<unknown>}
 */
export async function call(route, body, signal) {
  return await (await send(route, body, signal)).json();
}

/**
 * The events of one of OpenAI's streams. Throws on an error event, and if the stream breaks off.
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<unknown>}
 */
export async function* stream(route, body, signal) {
  const reader = (await send(route, body, signal)).body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; (piece = (await reader?.read())?.value) !== undefined;) {
    const lines = (rest + piece).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error.message, event.error.code);
      yield event;
    }
  }
  throw new Error("The stream ended early.");
}

/** @param {unknown} failure what `call` or `stream` threw */
export function explain(failure) {
  return failure instanceof ServerError ? failure.message : "The connection to the server failed.";
}
