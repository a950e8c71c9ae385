// The Chat view: which chat is open, and the answers that are being written.

import { fill, find, notify } from "../dom.js";
import { onSession } from "../session.js";
import { Answer } from "./answer.js";
import { addMessage, conversation, newChat, turnTo, versionsOf } from "./chats.js";
import { focusDraft, showComposer, startComposer } from "./composer.js";
import { MessageView } from "./message.js";
import { startSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { changes, chats, deleteChat, loadChats, saveChat } from "./store.js";

/**
 * @typedef {import("./chats.js").Chat} Chat
 * @typedef {import("./chats.js").Message} Message
 */

/** The view follows a growing answer unless it is scrolled further than this from the end. */
const NEAR_END_PIXELS = 60;

/** @type {Map<string, Answer>} By the id of their chat. They go on while another chat is open. */
const answers = new Map();
/** @type {Map<Message, MessageView>} */
let views = new Map();
let chat = newChat();
let followsEnd = true;
const sidebar = new Sidebar({ open, remove });

/** @type {import("./message.js").Actions} */
const actions = {
  edit: ({ parent, attachments }, text) => ask(parent, text, attachments),
  regenerate: ({ parent }) => answer(parent),
  turnTo(message) {
    turnTo(chat, message);
    saveChat(chat);
    show();
    views.get(message)?.node.focus();
  },
};

function show() {
  const [running, list, earlier] = [answers.get(chat.id), find("messages"), views];
  views = new Map(
    conversation(chat).map((message) => [message, earlier.get(message) ?? new MessageView(message, actions)]),
  );
  for (const [message, view] of earlier) if (!views.has(message)) view.node.remove();
  for (const [message, view] of views) {
    if (!view.node.isConnected) list.append(view.node);
    view.showText(running?.message === message ? running : undefined);
    view.showFooter(versionsOf(chat, message), Boolean(running));
  }
  find("welcome").hidden = views.size > 0;
  showComposer(Boolean(running));
  sidebar.show(chat.id);
}

/** @param {string} [id] Without one, a new chat. */
function open(id = "") {
  [chat, followsEnd] = [answers.get(id)?.chat ?? chats.get(id) ?? newChat(), true];
  show();
  focusDraft();
  sessionStorage.setItem("varve.chat.1", chat.id);
}

/** @param {Chat} doomed */
async function remove(doomed) {
  const running = answers.get(doomed.id);
  answers.delete(doomed.id);
  running?.stop();
  if (doomed.id === chat.id) open();
  await deleteChat(doomed);
  notify("The chat is deleted.", "info", { label: "Undo", act: () => saveChat(doomed) });
}

/**
 * @param {number} parent
 * @param {string} text
 * @param {Message["attachments"]} attachments
 */
function ask(parent, text, attachments) {
  if (answers.has(chat.id)) return notify("Stop the answer first, or let it finish.", "info");
  // They are about what came before, and would cover the conversation.
  fill(find("notices"));
  addMessage(chat, { parent, role: "user", text, attachments });
  answer(chat.leaf);
}

/** @param {number} parent */
async function answer(parent) {
  const running = new Answer(chat, parent);
  const { message, chat: own } = running;
  answers.set(own.id, running);
  saveChat(own);
  followsEnd = true;
  show();
  focusDraft();
  await running.run(() => views.get(message)?.showText(running));
  // It is gone from there if its chat was deleted meanwhile.
  if (answers.get(own.id) !== running) return;
  await saveChat(own);
  answers.delete(own.id);
  show();
  find("announcer").textContent = message.note || message.text;
}

function followEnd() {
  const scroller = find("scroller");
  let lastTop = 0;
  scroller.onscroll = () => {
    const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;
    // Growth alone can put the end out of reach, so only scrolling up counts as leaving it.
    followsEnd = isNearEnd || (followsEnd && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  };
  // Unfolding a thought should leave it where it is.
  scroller.addEventListener(
    "toggle",
    () => {
      followsEnd &&= answers.has(chat.id);
    },
    true,
  );
  const observer = new ResizeObserver(() => followsEnd && scroller.scrollTo(0, scroller.scrollHeight));
  // The room shrinks too, as when a phone's keyboard comes up.
  for (const node of [find("messages"), scroller]) observer.observe(node);
}

export async function startChat() {
  const stop = () => answers.get(chat.id)?.stop();
  startComposer((text, attachments) => ask(chat.leaf, text, attachments));
  startSettings();
  followEnd();
  onSession(show);
  find("stop").onclick = stop;
  find("composer").onkeydown = ({ key }) => {
    if (key === "Escape") stop();
  };
  changes.addEventListener("change", (event) => {
    const isChangedElsewhere = event instanceof CustomEvent && event.detail === chat.id && !answers.has(chat.id);
    if (!isChangedElsewhere) return sidebar.show(chat.id);
    chat = chats.get(chat.id) ?? newChat();
    show();
  });
  await loadChats();
  if (chat.messages.length === 0) open(sessionStorage.getItem("varve.chat.1") ?? "");
}
