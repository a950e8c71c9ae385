// Merges two copies of a chat. Messages are only ever added, and only the tab that began an answer changes it, so
// the merge is the union of the messages, each in its latest revision. Of two titles or models, the later one holds.

import { CHOICES, ROOT } from "./chats.js";

/**
 * @typedef {import("./chats.js").Chat} Chat
 * @typedef {import("./chats.js").Message} Message
 */

/**
 * A message without an id was stored before the copies could differ, so its index identifies it.
 * @param {Message} message
 * @param {number} index
 * @returns {string}
 */
function identity(message, index) {
  return message.id ?? `index ${index}`;
}

/**
 * Adds to `target` what only `source` has. The messages of `target` keep their objects and their indices.
 * @param {Chat} target
 * @param {Chat} source
 * @returns {number[]} For each message of `source`, its index in `target`.
 */
export function mergeInto(target, source) {
  const known = new Map(target.messages.map((message, index) => [identity(message, index), index]));
  /** @type {number[]} */
  const places = [];
  for (const [index, message] of source.messages.entries()) {
    const id = identity(message, index);
    const place = known.get(id) ?? target.messages.length;
    const parent = places[message.parent] ?? ROOT;
    const existing = target.messages[place];
    if (!existing) {
      target.messages.push(place === index ? { ...message, parent } : { ...message, parent, id });
    } else if ((message.revision ?? 0) > (existing.revision ?? 0)) {
      Object.assign(existing, message, { parent: existing.parent });
    }
    places.push(place);
  }
  for (const choice of CHOICES) {
    const time = source.chosen?.[choice] ?? 0;
    if (time <= (target.chosen?.[choice] ?? 0)) continue;
    target[choice] = source[choice] ?? "";
    target.chosen = { ...target.chosen, [choice]: time };
  }
  target.title ||= source.title;
  target.updated = Math.max(target.updated, source.updated);
  return places;
}
