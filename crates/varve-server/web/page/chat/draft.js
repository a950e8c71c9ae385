// Keeps the unsent message of this tab through a reload.

import { isAttachment } from "./chats.js";

/** @typedef {import("./chats.js").Attachment} Attachment */

// They are apart so that a keystroke does not store the attachments again.
const TEXT = "varve.draft.text.1";
const ATTACHMENTS = "varve.draft.attachments.1";

/** @type {Set<string>} The parts that storage has refused. */
const unsaved = new Set();

/**
 * @param {string} name
 * @param {string} value
 */
function keep(name, value) {
  try {
    // If the new value does not fit, the old one must not come back in its place.
    sessionStorage.removeItem(name);
    if (value) sessionStorage.setItem(name, value);
    unsaved.delete(name);
  } catch {
    if (value) unsaved.add(name);
    else unsaved.delete(name);
  }
}

/** @param {string} text */
export function keepDraftText(text) {
  keep(TEXT, text);
}

/** @param {Attachment[]} attachments */
export function keepDraftAttachments(attachments) {
  keep(ATTACHMENTS, attachments.length > 0 ? JSON.stringify(attachments) : "");
}

/** @returns {{text: string, attachments: Attachment[]}} */
export function loadDraft() {
  const draft = { text: "", attachments: [] };
  try {
    draft.text = sessionStorage.getItem(TEXT) ?? "";
    draft.attachments = JSON.parse(sessionStorage.getItem(ATTACHMENTS) ?? "[]").filter(isAttachment);
  } catch {
    // Storage is blocked or damaged, so there is no more to restore.
  }
  return draft;
}

// The browser asks before it drops a draft that is too large to keep.
addEventListener("beforeunload", (event) => {
  if (unsaved.size > 0) event.preventDefault();
});
