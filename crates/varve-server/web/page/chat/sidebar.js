// The list of chats, with search, export and import.

import { element, fill, find, firstClickOnly, iconButton, messageOf, notify } from "../dom.js";
import { exportText, matches, readExport } from "./chats.js";
import { chats, mergeChats } from "./store.js";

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
    notify(`Imported ${added} of ${found.length} ${found.length === 1 ? "chat" : "chats"}.${known}`, "info");
  } catch (error) {
    notify(`${file.name} was not imported: ${messageOf(error)}.`, "error");
  }
}

export class Sidebar {
  #search = find("search", HTMLInputElement);
  #currentId = "";
  /** What the list shows. It is rebuilt only when that changes, since rebuilding takes the focus away. */
  #shown = "";

  /** @param {{open: (id?: string) => void, remove: (chat: Chat) => void}} actions */
  constructor(actions) {
    this.actions = actions;
    this.#search.oninput = () => this.show(this.#currentId);
    find("new-chat").onclick = () => this.#open();
    find("open-sidebar").onclick = () => slide(true);
    find("scroller").onclick = () => slide(false);
    find("sidebar").onkeydown = ({ key }) => {
      if (key !== "Escape") return;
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
    this.actions.open(id);
  }

  /** @param {string} currentId */
  show(currentId) {
    this.#currentId = currentId;
    const query = this.#search.value;
    const found = [...chats.values()].filter((chat) => matches(chat, query)).sort((a, b) => b.updated - a.updated);
    const shown = JSON.stringify([currentId, query, found.map(({ id }) => id)]);
    if (shown === this.#shown) return;
    this.#shown = shown;
    const item = (/** @type {Chat} */ { id, title }) => {
      const ariaCurrent = id === currentId ? "true" : null;
      const remove = () => {
        const chat = chats.get(id);
        if (chat) this.actions.remove(chat);
      };
      const name = element(
        "button",
        { className: "title", ariaCurrent, onclick: () => this.#open(id) },
        title || "Untitled",
      );
      return element("li", {}, name, iconButton("trash", `Delete ${title}`, firstClickOnly(remove)));
    };
    const none = found.length === 0 && element("li", "quiet", query ? "No chat has these words." : "No chats yet.");
    fill(find("chat-list"), ...found.map(item), none);
  }
}
