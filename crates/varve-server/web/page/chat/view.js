// The Chat view: which chat is open, and the answers that are being written.

import { clearNotices, find, firstClickOnly, notify } from "../dom.js";
import { chooseModel, modelNamed, onSession, session } from "../session.js";
import { Answer, heartbeats, MAX_SILENCE_MILLISECONDS } from "./answer.js";
import { addMessage, choose, conversation, newChat, turnTo, versionsOf } from "./chats.js";
import { focusDraft, showComposer, showDraft, startComposer } from "./composer.js";
import { MessageView } from "./message.js";
import { lastCut, nextCut } from "./request.js";
import { startSettings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { changes, chats, deleteChat, loadChats, saveChat, saveProgress } from "./store.js";
import { adoptUnsaved, leaveUnsaved } from "./unsaved.js";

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
let lastScrollTop = 0;
const sidebar = new Sidebar({ open, remove });

/** @type {import("./message.js").Actions} */
const actions = {
  edit: ({ parent }, text, attachments) => ask(parent, text, attachments),
  regenerate: (message) => answer(message.parent, cutAfter(message)),
  waysOut,
  turnTo(message) {
    turnTo(chat, message);
    saveChat(chat);
    show();
    views.get(message)?.node.focus();
  },
};

/** @param {Message} message */
function waysOut(message) {
  if (!message.overflow || message !== chat.messages[chat.leaf]) return [];
  const history = conversation(chat).slice(0, -1);
  const question = history.at(-1);
  const cut = nextCut(history, message.omitted);
  /** @type {[string, () => unknown][]} */
  const ways = [];
  if (question) {
    const label = question.attachments.length > 0 ? "Edit the message or its files" : "Edit the message";
    ways.push([label, () => views.get(question)?.showEditor()]);
  }
  if (cut) ways.push(["Leave out older messages", () => answer(message.parent, cut)]);
  ways.push(["Start a new chat", () => open()]);
  return ways;
}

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

/**
 * @param {string} [id] Without one, a new chat.
 * @param {import("./search.js").Query} [query] The chat opens at the message that fits this best.
 */
function open(id = "", query) {
  const next = answers.get(id)?.chat ?? chats.get(id) ?? newChat();
  const match = query?.bestMessage(next);
  if (match && !answers.has(id) && !conversation(next).includes(match)) {
    turnTo(next, match);
    saveChat(next);
  }
  switchTo(next);
  focusDraft();
  if (!query || !match) return;
  followsEnd = false;
  views.get(match)?.reveal(query);
}

/** For when the view comes into sight. Connect may have chosen another model meanwhile. */
export function showChat() {
  if (chat.model) chooseModel(chat.model);
  focusDraft();
}

/** Makes the model that the user has just picked the open chat's. */
export function keepModel() {
  if (find("view-chat").hidden || chat.messages.length === 0) return;
  choose(chat, "model", session.model);
  saveChat(chat);
}

/** @param {Chat} next */
function switchTo(next) {
  chat = next;
  showDraft(chat.messages.length > 0 ? chat.id : "");
  if (chat.model) chooseModel(chat.model);
  show();
  goToEnd();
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
  if (chat.model && !find("view-chat").hidden) chooseModel(chat.model);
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
  notify(`Deleted “${doomed.title || "Untitled"}”.`, "info", { label: "Undo", act: () => saveChat(doomed) });
}

/**
 * @param {number} parent
 * @param {string} text
 * @param {Message["attachments"]} attachments
 */
function ask(parent, text, attachments) {
  if (answers.has(chat.id)) return notify("Stop the answer first, or let it finish.", "info");
  // They are about what came before, and would cover the conversation.
  clearNotices();
  const question = addMessage(chat, { parent, role: "user", text, attachments });
  showDraft(chat.id);
  answer(chat.leaf, cutAfter(question));
}

/** @param {Message} message One of the conversation on show. */
function cutAfter(message) {
  const path = conversation(chat);
  return lastCut(path.slice(0, path.indexOf(message) + 1), modelNamed(session.model)?.context ?? 0);
}

/**
 * @param {number} parent
 * @param {number} omitted
 */
async function answer(parent, omitted) {
  if (chat.model !== session.model) choose(chat, "model", session.model);
  const running = new Answer(chat, parent, omitted);
  const { message, chat: own } = running;
  answers.set(own.id, running);
  saveChat(own);
  show();
  goToEnd();
  focusDraft();
  await running.run(() => views.get(message)?.showText(running));
  // It is gone from there if its chat was deleted meanwhile.
  if (answers.get(own.id) !== running) return;
  await saveProgress(own);
  if (answers.get(own.id) === running) answers.delete(own.id);
  show();
  find("announcer").textContent = message.note || message.text;
}

/** New content may have moved the view up, which must not count as the user's scrolling. */
function goToEnd() {
  const scroller = find("scroller");
  followsEnd = true;
  scroller.scrollTo(0, scroller.scrollHeight);
  lastScrollTop = scroller.scrollTop;
}

function followEnd() {
  const scroller = find("scroller");
  scroller.onscroll = () => {
    const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;
    // Growth alone can put the end out of reach, so only scrolling up counts as leaving it.
    followsEnd = isNearEnd || (followsEnd && scroller.scrollTop >= lastScrollTop);
    lastScrollTop = scroller.scrollTop;
  };
  // Unfolding a thought should leave it where it is.
  scroller.addEventListener(
    "toggle",
    () => {
      followsEnd &&= answers.has(chat.id);
    },
    true,
  );
  const observer = new ResizeObserver(() => followsEnd && goToEnd());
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
  addEventListener("keydown", ({ key, defaultPrevented, isComposing }) => {
    const isTaken = defaultPrevented || isComposing || document.querySelector("dialog[open]");
    if (key === "Escape" && !isTaken && !find("view-chat").hidden) stop();
  });
  addEventListener("pagehide", () => leaveUnsaved(answers.values()));
  changes.addEventListener("change", (event) => showChange(/** @type {CustomEvent} */ (event).detail));
  heartbeats.onmessage = ({ data }) => noteHeartbeat(data);
  await loadChats();
  await adoptUnsaved().catch(() => notify("The end of an unfinished answer could not be restored.", "error"));
  if (chat.messages.length === 0) open(sessionStorage.getItem("varve.chat.1") ?? "");
}
