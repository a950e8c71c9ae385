// Makes a request of a conversation, and finds where to cut one that is too long for the context.

import { preferences } from "../preferences.js";

/** @typedef {import("./chats.js").Message} Message */

/** What an image counts as, in characters, beside texts. */
const IMAGE_LENGTH = 4000;

/** @param {Message} message */
function toApi({ role, text, reasoning, attachments }) {
  if (role === "assistant") return { role, content: text, reasoning_content: reasoning };
  const files = attachments.filter(({ kind }) => kind === "text");
  const quoted = files.map(({ name, data }) => `<file name=${JSON.stringify(name)}>\n${data}\n</file>\n\n`);
  const whole = quoted.join("") + text;
  const images = attachments.filter(({ kind }) => kind === "picture");
  const parts = images.map(({ data }) => ({ type: "image_url", image_url: { url: data } }));
  return { role, content: parts.length > 0 ? [...parts, { type: "text", text: whole }] : whole };
}

/**
 * The messages to send. A question that was refused as too long is left out, or every later request would fail too.
 * @param {Message[]} history Up to the question.
 * @param {number} omitted
 */
function turns(history, omitted) {
  const isSent = (/** @type {Message} */ { role, text }, /** @type {number} */ index) =>
    index >= omitted && (role === "user" ? history[index + 1]?.overflow !== "prompt" : text);
  return history.filter(isSent);
}

/**
 * @param {Message[]} history Up to the question.
 * @param {Message} answer
 * @param {import("../session.js").Abilities} abilities
 */
export function requestFor(history, { model, omitted = 0 }, { thinks }) {
  const { system, effort, sampling } = preferences;
  const messages = turns(history, omitted).map(toApi);
  return {
    ...sampling,
    model,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    reasoning_effort: (thinks && effort) || undefined,
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
  };
}

/**
 * How many messages the next answer leaves out. It keeps the last one's cut, so that the prefix cache still serves it,
 * unless the context has grown since, by a restart or with another model.
 * @param {Message[]} messages The conversation, with any answer that is to be replaced.
 * @param {number} context
 */
export function lastCut(messages, context) {
  const answers = messages.filter(({ role, overflow }) => role === "assistant" && overflow !== "prompt");
  const hasGrown = context > (answers.findLast(({ figures }) => figures)?.figures?.context ?? context);
  return hasGrown ? 0 : (answers.at(-1)?.omitted ?? 0);
}

/** @param {Message} message */
function lengthOf({ text, attachments }) {
  return attachments.reduce((sum, { kind, data }) => sum + (kind === "text" ? data.length : IMAGE_LENGTH), text.length);
}

/**
 * How many messages to leave out so that at most half remains of what is sent before the question. It is undefined if
 * nothing is.
 * @param {Message[]} history Up to the question.
 * @param {number} omitted
 */
export function nextCut(history, omitted = 0) {
  const sent = turns(history, omitted);
  const whole = sent.slice(0, -1).reduce((sum, message) => sum + lengthOf(message), 0);
  let dropped = 0;
  for (const message of sent) {
    if (message.role === "user" && dropped > 0 && 2 * dropped >= whole) return history.indexOf(message);
    dropped += lengthOf(message);
  }
  return undefined;
}
