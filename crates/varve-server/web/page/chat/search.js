// Finds words in chats: in the title, and in the text, reasoning and files of every version of every message.

import { conversation } from "./chats.js";

/**
 * @typedef {import("./chats.js").Chat} Chat
 * @typedef {import("./chats.js").Message} Message
 */

export class Query {
  /** @param {string} text Words, in any order and letter case. */
  constructor(text) {
    const words = text.split(/\s+/).filter(Boolean);
    // Patterns need no lower-case copy of files that may have megabytes.
    this.patterns = words.map((word) => new RegExp(word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu"));
  }

  /**
   * How many of the words occur in any of the texts.
   * @param {string[]} texts
   */
  hits(...texts) {
    return this.patterns.filter((pattern) => texts.some((text) => pattern.test(text))).length;
  }

  /** @param {Chat} chat */
  matches({ title, messages }) {
    return this.patterns.length === 0 || this.hits(title, ...messages.flatMap(textsOf)) === this.patterns.length;
  }

  /**
   * The message with the most of the words, if any has one. Among equals, the conversation on show goes first.
   * @param {Chat} chat
   */
  bestMessage(chat) {
    const candidates = [...new Set([...conversation(chat), ...chat.messages])];
    const hits = candidates.map((message) => this.hits(...textsOf(message)));
    return candidates[hits.indexOf(Math.max(1, ...hits))];
  }
}

/** @param {Message} message */
function textsOf({ text, reasoning, attachments }) {
  return [text, reasoning, ...attachments.flatMap(({ kind, name, data }) => (kind === "text" ? [name, data] : name))];
}
