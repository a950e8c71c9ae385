// Rescues the end of an answer whose page is reloaded or closed. IndexedDB finishes no write by then, and local storage
// does, so the answer waits there until a page next starts.

import { chats, saveProgress } from "./store.js";

const PREFIX = "varve.answer.1.";

/** @param {Iterable<import("./answer.js").Answer>} answers */
export function leaveUnsaved(answers) {
  for (const { chat, message } of answers)
    localStorage.setItem(PREFIX + message.id, JSON.stringify({ chatId: chat.id, message }));
}

/** The chats must have been loaded. */
export async function adoptUnsaved() {
  for (const name of Object.keys(localStorage).filter((name) => name.startsWith(PREFIX))) {
    const entry = localStorage.getItem(name);
    localStorage.removeItem(name);
    const { chatId, message } = JSON.parse(entry ?? "{}");
    const chat = chats.get(chatId);
    const stored = chat?.messages.find(({ id }) => id === message.id);
    if (chat && stored && message.revision > (stored.revision ?? 0)) {
      Object.assign(stored, message, { parent: stored.parent });
      await saveProgress(chat);
    }
  }
}
