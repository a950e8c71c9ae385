// The Chat view: which chat is open, and the answers that are being written.

import { fill, find, firstClickOnly, notify } from "../dom.js";
import { onSession } from "../session.js";
import { Answer, heartbeats, MAX_SILENCE_MILLISECONDS } from "./answer.js";
import { addMessage, conversation, newChat, turnTo, versionsOf } from "./chats.js";
import { focusDraft, showComposer, startComposer } from "./composer.js";
import { MessageView } from "./message.js";
import { startSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { changes, chats, deleteChat, loadChats, saveChat, saveProgress } from "./store.js";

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
/** @type {Map<string | undefined, number>} By message id, the answers that other tabs are writing, with their timers. */
const foreignAnswers = new Map();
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

/** @param {Message} message */
function keepInSight(message) {
  if (!conversation(chat).includes(message)) turnTo(chat, message);
}

function show() {
  const running = answers.get(chat.id);
  const list = find("messages");
  const earlier = views;
  // Another tab may have turned to a different version, which must not hide an answer that is running here.
  if (running) keepInSight(running.message);
  views = new Map(
    conversation(chat).map((message) => [message, earlier.get(message) ?? new MessageView(message, actions)]),
  );
  for (const [message, view] of earlier) if (!views.has(message)) view.node.remove();
  for (const [message, view] of views) {
    if (!view.node.isConnected) list.append(view.node);
    view.isWrittenElsewhere = foreignAnswers.has(message.id);
    view.showText(running?.message === message ? running : undefined);
    view.showFooter(versionsOf(chat, message), Boolean(running));
  }
  find("welcome").hidden = views.size > 0;
  showComposer(Boolean(running));
  sidebar.show(chat.id);
}

/** @param {string} [id] Without one, a new chat. */
function open(id = "") {
  switchTo(answers.get(id)?.chat ?? chats.get(id) ?? newChat());
  focusDraft();
}

/** @param {Chat} next */
function switchTo(next) {
  chat = next;
  followsEnd = true;
  show();
  sessionStorage.setItem("varve.chat.1", chat.id);
}

/** @param {string} id Of a chat that has been deleted. */
function abandonAnswer(id) {
  answers.get(id)?.stop();
  answers.delete(id);
}

/** @param {string | null} id Of the chat that another tab may have changed or deleted. */
function showChange(id) {
  if (id !== null && !chats.has(id)) abandonAnswer(id);
  if (id !== chat.id) return sidebar.show(chat.id);
  if (chats.get(id) !== chat) return switchTo(chats.get(id) ?? newChat());
  for (const [message, view] of views) if (view.isEditing) keepInSight(message);
  show();
}

/** @param {string} messageId */
function noteHeartbeat(messageId) {
  const isNew = !foreignAnswers.has(messageId);
  const expire = () => {
    foreignAnswers.delete(messageId);
    show();
  };
  clearTimeout(foreignAnswers.get(messageId));
  foreignAnswers.set(messageId, setTimeout(expire, MAX_SILENCE_MILLISECONDS));
  if (isNew) show();
}

/** @param {Chat} doomed */
async function remove(doomed) {
  abandonAnswer(doomed.id);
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
  await saveProgress(own);
  if (answers.get(own.id) === running) answers.delete(own.id);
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
  // It appears in the place of the send button.
  find("stop").onclick = firstClickOnly(stop);
  find("composer").onkeydown = ({ key }) => {
    if (key === "Escape") stop();
  };
  changes.addEventListener("change", (event) => showChange(/** @type {CustomEvent} */ (event).detail));
  heartbeats.onmessage = ({ data }) => noteHeartbeat(data);
  await loadChats();
  if (chat.messages.length === 0) open(sessionStorage.getItem("varve.chat.1") ?? "");
}
