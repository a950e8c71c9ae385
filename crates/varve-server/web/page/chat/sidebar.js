// The list of chats, with search, renaming, export and import.

import { element, fill, find, firstClickOnly, iconButton, messageOf, notify, update } from "../dom.js";
import { counted } from "../format.js";
import { choose, exportText, readExport } from "./chats.js";
import { Query } from "./search.js";
import { chats, mergeChats, saveChat } from "./store.js";

/** @typedef {import("./chats.js").Chat} Chat */

/** @param {boolean} isOpen Matters only on a narrow screen. */
function slide(isOpen) {
  find("sidebar").classList.toggle("open", isOpen);
  find("open-sidebar").ariaExpanded = String(isOpen);
  if (isOpen) find("new-chat").focus();
}

function exportChats() {
  const href = URL.createObjectURL(new Blob([exportText([...chats.values()])], { type: "application/json" }));
  element("a", { href, download: `varve-chats-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {File} file */
async function importChats(file) {
  try {
    const found = readExport(await file.text());
    const added = await mergeChats(found);
    const known = added < found.length ? " The others were here already." : "";
    notify(`Imported ${added} of ${counted(found.length, "chat")}.${known}`, "info");
  } catch (error) {
    notify(`${file.name} was not imported: ${messageOf(error)}.`, "error");
  }
}

export class Sidebar {
  #search = find("search", HTMLInputElement);
  #currentId = "";
  /** What the list shows. Saves ask for it every few seconds, and it seldom changes. */
  #shown = "";
  #isRenaming = false;

  /** @param {{open: (id?: string, query?: Query) => void, remove: (chat: Chat) => void}} actions */
  constructor(actions) {
    this.actions = actions;
    this.#search.oninput = () => this.show(this.#currentId);
    find("new-chat").onclick = () => this.#open();
    find("open-sidebar").onclick = () => slide(true);
    find("scroller").onclick = () => slide(false);
    find("sidebar").onkeydown = (event) => {
      if (event.key !== "Escape" || !find("sidebar").classList.contains("open")) return;
      event.preventDefault();
      slide(false);
      find("draft").focus();
    };
    find("export").onclick = exportChats;
    const picker = find("import-file", HTMLInputElement);
    find("import").onclick = () => picker.click();
    picker.onchange = () => {
      for (const file of picker.files ?? []) importChats(file);
      picker.value = "";
    };
  }

  /** @param {string} [id] */
  #open(id) {
    slide(false);
    this.actions.open(id, new Query(this.#search.value));
  }

  /**
   * Puts a field in the place of a chat's entry. Enter or leaving it keeps the new title, and Esc the old one.
   * @param {string} id
   * @param {HTMLElement} entry
   */
  #rename(id, entry) {
    const field = element("input", { value: chats.get(id)?.title, ariaLabel: "Title", maxLength: 200 });
    const end = (/** @type {string} */ title) => {
      const chat = chats.get(id);
      field.onblur = null;
      this.#isRenaming = false;
      this.#shown = "";
      if (chat && title && title !== chat.title) {
        choose(chat, "title", title);
        saveChat(chat);
      }
      this.show(this.#currentId);
    };
    field.onblur = () => end(field.value.trim());
    field.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation();
      end(event.key === "Enter" ? field.value.trim() : "");
      const button = find("chat-list").querySelector(`[data-key="${CSS.escape(id)}"] .title`);
      if (button instanceof HTMLElement) button.focus();
    };
    this.#isRenaming = true;
    fill(entry, field);
    field.select();
  }

  /** @param {Chat} chat */
  #entry({ id, title }) {
    const ariaCurrent = id === this.#currentId ? "true" : null;
    const remove = () => {
      const chat = chats.get(id);
      if (chat) this.actions.remove(chat);
    };
    /** @param {MouseEvent} event */
    const rename = ({ currentTarget: button }) =>
      button instanceof Element && button.parentElement && this.#rename(id, button.parentElement);
    const entry = element(
      "li",
      {},
      element("button", { className: "title", ariaCurrent, onclick: () => this.#open(id) }, title || "Untitled"),
      iconButton("edit", `Rename ${title}`, rename),
      iconButton("trash", `Delete ${title}`, firstClickOnly(remove)),
    );
    entry.dataset.key = id;
    return entry;
  }

  /** @param {string} currentId */
  show(currentId) {
    this.#currentId = currentId;
    const words = this.#search.value;
    const query = new Query(words);
    const found = [...chats.values()].filter((chat) => query.matches(chat)).sort((a, b) => b.updated - a.updated);
    const shown = JSON.stringify([currentId, words, found.map(({ id, title }) => [id, title])]);
    if (shown === this.#shown || this.#isRenaming) return;
    this.#shown = shown;
    const none = found.length === 0 && element("li", "quiet", words ? "No chat has these words." : "No chats yet.");
    update(find("chat-list"), ...found.map((chat) => this.#entry(chat)), none);
  }
}
