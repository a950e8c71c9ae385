// Keeps the chats in IndexedDB, which has room for images, and in step between tabs.
//
// Each tab has its own copy of a chat. A save merges that copy into the stored record within one transaction, and
// then tells the other tabs, which merge the record into theirs. So no tab can overwrite another's messages.

import { messageOf, notify } from "../dom.js";
import { isChat, newId, ROOT } from "./chats.js";
import { mergeInto } from "./merge.js";

/** @typedef {import("./chats.js").Chat} Chat */

const TABLE = "chats";
const otherTabs = new BroadcastChannel("varve.chats");

/** @type {Map<string, Chat>} By id. They stay here even if the browser cannot store them. */
export const chats = new Map();
/** Sends `change`, whose `detail` is a chat's id if the change may come from another tab. */
export const changes = new EventTarget();
/** @type {Set<string>} The chats that have been in storage. If one is missing there, it was deleted. */
const storedIds = new Set();
/** @type {Map<string, number>} By id, how often the user has changed each chat in this tab. */
const edits = new Map();
/** @type {Promise<IDBDatabase> | undefined} */
let database;

/** @returns {Promise<IDBDatabase>} */
function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("varve", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(TABLE, { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/**
 * @template Result
 * @param {IDBTransactionMode} mode
 * @param {(table: IDBObjectStore) => IDBRequest<Result>} work
 * @returns {Promise<Result>}
 */
async function transact(mode, work) {
  database ??= open();
  const transaction = (await database).transaction(TABLE, mode);
  const request = work(transaction.objectStore(TABLE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** @param {unknown} error */
function complain(error) {
  notify(`The browser cannot keep chats (${messageOf(error)}). Export them before you close this tab.`, "error");
}

/** @param {string} [foreignId] */
function announce(foreignId) {
  changes.dispatchEvent(new CustomEvent("change", { detail: foreignId }));
}

/**
 * Brings a record into this tab's copy of its chat.
 * @param {string} id
 * @param {Promise<unknown>} reading The record, from a transaction that has just been requested.
 */
async function adopt(id, reading) {
  const editsBefore = edits.get(id);
  const record = await reading;
  // A later transaction of this tab is on its way, and its result is the one that counts.
  if (edits.get(id) !== editsBefore) return;
  const own = chats.get(id);
  if (isChat(record)) {
    storedIds.add(id);
    if (own) own.leaf = mergeInto(own, record)[record.leaf] ?? ROOT;
    else chats.set(id, record);
  } else if (record === undefined) {
    chats.delete(id);
  }
  announce(id);
}

/** @param {string} id */
function countEdit(id) {
  edits.set(id, (edits.get(id) ?? 0) + 1);
}

/** Records of another version are left alone. */
export async function loadChats() {
  otherTabs.onmessage = ({ data: id }) =>
    adopt(
      id,
      transact("readonly", (table) => table.get(id)),
    );
  const records = (await transact("readonly", (table) => table.getAll()).catch(complain)) ?? [];
  const readable = records.filter(isChat);
  for (const chat of readable) {
    storedIds.add(chat.id);
    if (!chats.has(chat.id)) chats.set(chat.id, chat);
  }
  if (readable.length < records.length)
    notify("Some chats are damaged or from a newer varve, and are hidden.", "error");
  announce();
}

/**
 * Replaces a chat's record with what `update` makes of it, and tells the other tabs.
 * @param {string} id
 * @param {(record: Chat | undefined) => Chat | undefined} update `undefined` stands for no record.
 * @returns {Promise<Chat | undefined>} The new record.
 */
async function rewrite(id, update) {
  /** @type {Chat | undefined} */
  let updated;
  let isUnreadable = false;
  await transact("readwrite", (table) => {
    const request = table.get(id);
    request.onsuccess = () => {
      isUnreadable = request.result !== undefined && !isChat(request.result);
      if (isUnreadable) return;
      updated = update(request.result);
      if (updated) table.put(updated);
      else table.delete(id);
    };
    return request;
  });
  if (isUnreadable) throw new Error("the stored chat is damaged or from a newer varve");
  if (updated) storedIds.add(id);
  otherTabs.postMessage(id);
  return updated;
}

/**
 * Stores a change that the user made, including which conversation is on show.
 * @param {Chat} chat
 */
export async function saveChat(chat) {
  const { id, leaf } = chat;
  countEdit(id);
  // When a deletion is undone, the chat may have come back through another tab already.
  const current = chats.get(id);
  if (current && current !== chat) mergeInto(chat, current);
  chats.set(id, chat);
  announce();
  const writing = rewrite(id, (record) => {
    if (!record) return { ...chat, leaf };
    record.leaf = mergeInto(record, chat)[leaf] ?? ROOT;
    return record;
  });
  await adopt(id, writing).catch(complain);
}

/**
 * Stores the progress of an answer. It never brings back a deleted chat, nor undoes another tab's choice of version.
 * @param {Chat} chat
 */
export async function saveProgress(chat) {
  const writing = rewrite(chat.id, (record) => {
    if (!record) return storedIds.has(chat.id) || !chats.has(chat.id) ? undefined : chat;
    mergeInto(record, chat);
    return record;
  });
  await adopt(chat.id, writing).catch(complain);
}

/**
 * `chat` first receives what only its record has, so saving it undoes the deletion in full.
 * @param {Chat} chat
 */
export async function deleteChat(chat) {
  countEdit(chat.id);
  chats.delete(chat.id);
  announce();
  const discard = (/** @type {Chat | undefined} */ record) => {
    if (record) mergeInto(chat, record);
    return undefined;
  };
  await rewrite(chat.id, discard).catch(complain);
}

/**
 * Overwrites nothing: another state of a known chat comes in beside it. Gives the number of new chats.
 * @param {Chat[]} imported
 */
export async function mergeChats(imported) {
  const known = new Set([...chats.values()].map((chat) => JSON.stringify(chat.messages)));
  const fresh = imported.filter((chat) => !known.has(JSON.stringify(chat.messages)));
  // Hidden records have ids too.
  const keys = await transact("readonly", (table) => table.getAllKeys()).catch(() => []);
  const storedKeys = new Set(keys);
  for (const chat of fresh) {
    const isTaken = chats.has(chat.id) || storedKeys.has(chat.id);
    await saveChat(isTaken ? { ...chat, id: newId() } : chat);
  }
  return fresh.length;
}
