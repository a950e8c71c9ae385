// Keeps each chat's unsent message in this tab, also through a reload.

/** @typedef {import("./chats.js").Attachment} Attachment */

// A chat's id follows. They are apart so that a keystroke does not store the attachments again.
const TEXT = "varve.draft.text.1.";
const ATTACHMENTS = "varve.draft.attachments.1.";

/** @type {Map<string, string>} By name, the values that storage has refused. */
const unsaved = new Map();

/**
 * @param {string} name
 * @param {string} value
 */
function keep(name, value) {
  unsaved.delete(name);
  try {
    // If the new value does not fit, the old one must not come back in its place.
    sessionStorage.removeItem(name);
    if (value) sessionStorage.setItem(name, value);
  } catch {
    if (value) unsaved.set(name, value);
  }
}

/** @param {string} name */
function kept(name) {
  try {
    return unsaved.get(name) ?? sessionStorage.getItem(name) ?? "";
  } catch {
    // Storage is blocked.
    return "";
  }
}

/**
 * @param {string} chatId
 * @param {string} text
 */
export function keepDraftText(chatId, text) {
  keep(TEXT + chatId, text);
}

/**
 * @param {string} chatId
 * @param {Attachment[]} attachments
 */
export function keepDraftAttachments(chatId, attachments) {
  keep(ATTACHMENTS + chatId, attachments.length > 0 ? JSON.stringify(attachments) : "");
}

/**
 * @param {string} chatId
 * @returns {{text: string, attachments: Attachment[]}}
 */
export function loadDraft(chatId) {
  return { text: kept(TEXT + chatId), attachments: JSON.parse(kept(ATTACHMENTS + chatId) || "[]") };
}

// The browser asks before it drops a draft that is too large to keep.
addEventListener("beforeunload", (event) => {
  if (unsaved.size > 0) event.preventDefault();
});
