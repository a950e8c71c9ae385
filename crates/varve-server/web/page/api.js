// Requests to the server, with the key. Paths are relative, so that the page works under a gateway's prefix.

const KEY_NAME = "varve.key.1";

let key = "";
try {
  key = sessionStorage.getItem(KEY_NAME) ?? localStorage.getItem(KEY_NAME) ?? "";
} catch {
  // With storage blocked, the key is asked for at each load.
}

/** Sends `unauthorized` when the key is refused, and `unreachable` when nothing answers. */
export const troubles = new EventTarget();

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if the server did not answer.
   * @param {string} code The server's name for this kind of error, if it has one.
   */
  constructor(message, status, code = "") {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/**
 * A path into the request, such as `messages[0].content[0]`, means nothing to somebody who did not write it.
 * @param {{message: string, param?: string | null, code?: string | null}} error As the server sends it.
 * @param {number} status
 */
function serversError({ message, param, code }, status) {
  const words = param?.startsWith("messages") ? message.replace(`${param}: `, "") : message;
  return new ApiError(sentence(words), status, code ?? "");
}

export function currentKey() {
  return key;
}

/**
 * @param {string} value
 * @param {boolean} outlivesTab
 */
export function keepKey(value, outlivesTab) {
  key = value;
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY_NAME);
  if (value) (outlivesTab ? localStorage : sessionStorage).setItem(KEY_NAME, value);
}

/** @param {string} message */
function unreachable(message) {
  troubles.dispatchEvent(new Event("unreachable"));
  return new ApiError(message, 0);
}

/**
 * Gives a response that is OK, or throws the server's own words. A body makes it a POST.
 * @param {string} path
 * @param {{body?: string, signal?: AbortSignal | null, offer?: string}} options `offer` is a key to try.
 */
export async function request(path, { body, signal = AbortSignal.timeout(30_000), offer = key } = {}) {
  /** @type {HeadersInit} */
  const headers = offer ? { authorization: `Bearer ${offer}` } : {};
  const response = await fetch(path, { method: body === undefined ? "GET" : "POST", headers, body, signal }).catch(
    (error) => Promise.reject(error.name === "AbortError" ? error : unreachable("The server cannot be reached.")),
  );
  if (response.ok) return response;
  if (response.status === 401 && offer === key) troubles.dispatchEvent(new Event("unauthorized"));
  const answer = await response.json().catch(() => null);
  throw serversError(answer?.error ?? { message: `the server answered ${response.status}` }, response.status);
}

/**
 * @param {string} path
 * @param {string} [body]
 */
export async function json(path, body) {
  return (await request(path, { body })).json();
}

/** @param {string} message */
function sentence(message) {
  return message.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase()).replace(/\.?$/, ".");
}

/**
 * The chunks of one of OpenAI's streams. One that ends before `[DONE]` is an error.
 * @param {string} path
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* stream(path, body, signal) {
  const response = await request(path, { body: JSON.stringify(body), signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const piece = await reader?.read().catch(() => null);
    signal.throwIfAborted();
    if (!piece || piece.done) throw unreachable("The connection to the server was lost.");
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw serversError(chunk.error, 500);
      yield chunk;
    }
  }
}
