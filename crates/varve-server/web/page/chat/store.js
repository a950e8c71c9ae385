// Keeps the chats in IndexedDB, which has room for pictures, and in step between tabs.

import { messageOf, notify } from "../dom.js";
import { isChat, newId } from "./chats.js";

/** @typedef {import("./chats.js").Chat} Chat */

const TABLE = "chats";
const otherTabs = new BroadcastChannel("varve.chats");

/** @type {Map<string, Chat>} By id. They stay here even if the browser cannot store them. */
export const chats = new Map();
/** Sends `change`, whose `detail` is a chat's id if another tab has changed that one. */
export const changes = new EventTarget();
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

/** Records of another version are left alone. */
export async function loadChats() {
  const records = (await transact("readonly", (table) => table.getAll()).catch(complain)) ?? [];
  const readable = records.filter(isChat);
  for (const chat of readable) chats.set(chat.id, chat);
  if (readable.length < records.length)
    notify("Some chats are damaged or from a newer varve, and are hidden.", "error");
  otherTabs.onmessage = async ({ data: id }) => {
    const record = await transact("readonly", (table) => table.get(id));
    if (isChat(record)) chats.set(id, record);
    else chats.delete(id);
    announce(id);
  };
  announce();
}

/** @param {Chat} chat */
export async function saveChat(chat) {
  chats.set(chat.id, chat);
  announce();
  await transact("readwrite", (table) => table.put(chat)).then(() => otherTabs.postMessage(chat.id), complain);
}

/** @param {Chat} chat */
export async function deleteChat({ id }) {
  chats.delete(id);
  announce();
  await transact("readwrite", (table) => table.delete(id)).then(() => otherTabs.postMessage(id), complain);
}

/**
 * Overwrites nothing: another state of a known chat comes in beside it. Gives the number of new chats.
 * @param {Chat[]} imported
 */
export async function mergeChats(imported) {
  const known = new Set([...chats.values()].map((chat) => JSON.stringify(chat.messages)));
  const fresh = imported.filter((chat) => !known.has(JSON.stringify(chat.messages)));
  for (const chat of fresh) await saveChat(chats.has(chat.id) ? { ...chat, id: newId() } : chat);
  return fresh.length;
}
