// A chat as it is stored and exported.
//
// Its messages form a tree, so that editing and regenerating lose nothing: each names its parent by index, and the
// conversation is the path from the root to `leaf`.

/**
 * @typedef {object} Attachment
 * @property {"picture" | "text"} kind An image is stored and exported as "picture".
 * @property {string} name
 * @property {string} data An image's data URL, or the text.
 * @property {number} [size] The file's bytes.
 *
 * @typedef {{tokens: number, rate: number | null, used: number, context: number}} Figures
 *
 * @typedef {object} Message
 * @property {string} [id] The same in every tab's copy of the chat. Messages of the first release have none.
 * @property {number} [revision] Rises whenever an answer grows or ends.
 * @property {number} parent `ROOT`, or the index of an earlier message.
 * @property {"user" | "assistant"} role
 * @property {string} text
 * @property {string} reasoning
 * @property {Attachment[]} attachments
 * @property {string} note Why an answer is not whole.
 * @property {boolean} hasFailed
 * @property {Figures | null} figures
 * @property {string} [model] The one that wrote an answer.
 * @property {number} [omitted] How many messages at the conversation's start an answer's request left out.
 * @property {"prompt" | "answer"} [overflow] Which part of an answer's request did not fit the context.
 *
 * @typedef {object} Chat
 * @property {number} version
 * @property {string} id
 * @property {string} title
 * @property {number} updated Milliseconds since 1970.
 * @property {Message[]} messages
 * @property {number} leaf
 * @property {string} [model] The one that is to write the next answer.
 * @property {Partial<Record<Choice, number>>} [chosen] When each was last set, so that tabs can tell which is later.
 *
 * @typedef {typeof CHOICES[number]} Choice
 */

export const ROOT = -1;
export const CHOICES = /** @type {const} */ (["title", "model"]);
const VERSION = 1;
const FORMAT = "varve-chats";
const IMAGE_DATA_URL = /^data:image\/(png|jpeg|webp|gif);base64,/;

export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1)).join("");
}

/** @returns {Chat} */
export function newChat() {
  return { version: VERSION, id: newId(), title: "", updated: Date.now(), messages: [], leaf: ROOT };
}

/**
 * Makes the new message the chat's leaf.
 * @param {Chat} chat
 * @param {Pick<Message, "parent" | "role"> & Partial<Message>} fields
 */
export function addMessage(chat, fields) {
  /** @type {Message} */
  const message = {
    id: newId(),
    text: "",
    reasoning: "",
    attachments: [],
    note: "",
    hasFailed: false,
    figures: null,
    ...fields,
  };
  chat.leaf = chat.messages.push(message) - 1;
  chat.title ||= [...(message.text.trim() || message.attachments[0]?.name || "").slice(0, 200)].slice(0, 80).join("");
  chat.updated = Date.now();
  return message;
}

/**
 * @param {Chat} chat
 * @param {Choice} choice
 * @param {string} value
 */
export function choose(chat, choice, value) {
  chat[choice] = value;
  // It must win over the last one even if the clock has been set back.
  chat.chosen = { ...chat.chosen, [choice]: Math.max(Date.now(), (chat.chosen?.[choice] ?? 0) + 1) };
}

/** @param {Chat} chat */
export function conversation({ messages, leaf }) {
  const path = [];
  for (let message = messages[leaf]; message; message = messages[message.parent]) path.unshift(message);
  return path;
}

/**
 * A message and those that were written in its place.
 * @param {Chat} chat
 * @param {Message} message
 */
export function versionsOf(chat, message) {
  return chat.messages.filter((other) => other.parent === message.parent);
}

/**
 * Turns to the latest conversation that goes through a message.
 * @param {Chat} chat
 * @param {Message} message
 */
export function turnTo(chat, message) {
  for (let next = chat.messages.indexOf(message); next >= 0; ) {
    chat.leaf = next;
    next = chat.messages.findLastIndex((other) => other.parent === chat.leaf);
  }
}

/**
 * @param {any} value
 * @param {Record<string, string>} types
 */
function hasFields(value, types) {
  return Object.entries(types).every(([name, type]) => typeof value?.[name] === type);
}

/** @param {any} file */
function isAttachment(file) {
  if (!hasFields(file, { name: "string", data: "string" }) || !Number.isInteger(file.size ?? 0)) return false;
  return file.kind === "text" || (file.kind === "picture" && IMAGE_DATA_URL.test(file.data));
}

/**
 * @param {any} message
 * @param {number} index
 */
function isMessage(message, index) {
  if (!hasFields(message, { text: "string", reasoning: "string", note: "string", hasFailed: "boolean" })) return false;
  const { id = "", revision = 0, model = "", omitted = 0, parent, role, attachments, figures } = message;
  const hasRate = figures?.rate === null || typeof figures?.rate === "number";
  return (
    typeof id === "string" &&
    typeof model === "string" &&
    Number.isInteger(revision) &&
    Number.isInteger(omitted) &&
    isIndexBefore(parent, index) &&
    ["user", "assistant"].includes(role) &&
    Array.isArray(attachments) &&
    attachments.every(isAttachment) &&
    (figures === null || (hasRate && hasFields(figures, { tokens: "number", used: "number", context: "number" })))
  );
}

/**
 * @param {any} value
 * @param {number} end
 */
function isIndexBefore(value, end) {
  return Number.isInteger(value) && value >= ROOT && value < end;
}

/**
 * @param {any} chat
 * @returns {chat is Chat}
 */
export function isChat(chat) {
  return (
    hasFields(chat, { id: "string", title: "string", updated: "number" }) &&
    chat.version === VERSION &&
    typeof (chat.model ?? "") === "string" &&
    CHOICES.every((choice) => typeof (chat.chosen?.[choice] ?? 0) === "number") &&
    Array.isArray(chat.messages) &&
    chat.messages.every(isMessage) &&
    isIndexBefore(chat.leaf, chat.messages.length)
  );
}

/** @param {Chat[]} chats */
export function exportText(chats) {
  return JSON.stringify({ format: FORMAT, version: VERSION, chats }, null, 1);
}

/**
 * Gives all of a file's chats, or throws the reason.
 * @param {string} text
 * @returns {Chat[]}
 */
export function readExport(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON, or it is cut short");
  }
  if (file?.format !== FORMAT || !Array.isArray(file.chats)) throw new Error("it is not an export of varve's chats");
  if (file.version !== VERSION)
    throw new Error(`it has version ${file.version}, and this varve reads version ${VERSION}`);
  const damaged = file.chats.findIndex((/** @type {unknown} */ chat) => !isChat(chat));
  if (damaged >= 0) throw new Error(`its chat number ${damaged + 1} is damaged`);
  return file.chats;
}
