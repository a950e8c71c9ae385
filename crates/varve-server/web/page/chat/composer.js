// Where a message is written, and its files are gathered.

import { fill, find, hasTouchKeyboard, submitOnEnter } from "../dom.js";
import { onPreferences, prefer, preferences } from "../preferences.js";
import { session } from "../session.js";
import { readAttachments, removableChips } from "./attachments.js";
import { keepDraftAttachments, keepDraftText, loadDraft } from "./draft.js";

/** @typedef {import("./chats.js").Attachment} Attachment */

const form = find("composer", HTMLFormElement);
const draft = find("draft", HTMLTextAreaElement);
const effort = find("effort", HTMLSelectElement);
const send = find("send", HTMLButtonElement);
/** @type {Attachment[]} */
let attachments = [];
/** The id of the chat whose draft is shown. It is empty for a new chat, which has no lasting id before its first message. */
let owner = "";

/** @param {Attachment[]} list */
function showAttachments(list) {
  attachments = list;
  fill(find("attachments"), ...removableChips(list, setAttachments));
}

/** @param {Attachment[]} list */
function setAttachments(list) {
  keepDraftAttachments(owner, list);
  showAttachments(list);
}

/** @param {FileList | null | undefined} files */
async function attach(files) {
  const chatId = owner;
  const added = await readAttachments(files);
  if (chatId === owner) setAttachments([...attachments, ...added]);
  else keepDraftAttachments(chatId, [...loadDraft(chatId).attachments, ...added]);
}

/** @param {string} chatId */
export function showDraft(chatId) {
  owner = chatId;
  const kept = loadDraft(chatId);
  draft.value = kept.text;
  showAttachments(kept.attachments);
  fitDraft();
}

/** Not on a touch screen, where its keyboard would cover half of the conversation. */
export function focusDraft() {
  if (!hasTouchKeyboard()) draft.focus();
}

function fitDraft() {
  draft.style.height = "auto";
  if (draft.value) draft.style.height = `${draft.scrollHeight}px`;
}

/** @param {boolean} isAnswering */
export function showComposer(isAnswering) {
  const hadFocus = [send, find("stop")].some((button) => button === document.activeElement);
  Object.assign(send, { hidden: isAnswering, disabled: isAnswering || session.phase !== "ready" });
  find("stop").hidden = !isAnswering;
  effort.hidden = !session.abilities.thinks;
  if (hadFocus) focusDraft();
}

/** @param {(text: string, attachments: Attachment[]) => void} onSend */
export function startComposer(onSend) {
  form.onsubmit = (event) => {
    event.preventDefault();
    if (send.disabled || (!draft.value.trim() && attachments.length === 0)) return;
    const [text, files] = [draft.value, attachments];
    keepDraftText(owner, "");
    keepDraftAttachments(owner, []);
    showDraft(owner);
    onSend(text, files);
  };
  // It appears in the place of the stop button.
  send.onclick = (event) => event.detail <= 1;
  draft.oninput = () => {
    keepDraftText(owner, draft.value);
    fitDraft();
  };
  // The field has no height to measure until its view is shown.
  new ResizeObserver(() => draft.value && requestAnimationFrame(fitDraft)).observe(find("view-chat"));
  draft.onkeydown = (event) => submitOnEnter(event, form);
  draft.onpaste = (event) => {
    // Office programs put an image of the text beside the text.
    if (!event.clipboardData?.files.length || event.clipboardData.getData("text/plain")) return;
    event.preventDefault();
    attach(event.clipboardData.files);
  };

  const picker = find("attach-file", HTMLInputElement);
  find("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(picker.files);
    picker.value = "";
  };
  const view = find("view-chat");
  view.ondragover =
    view.ondragleave =
    view.ondrop =
      (event) => {
        if (!event.dataTransfer?.types.includes("Files")) return;
        event.preventDefault();
        form.classList.toggle("awaits-drop", event.type === "dragover");
        if (event.type === "drop") attach(event.dataTransfer.files);
      };

  onPreferences(() => {
    effort.value = preferences.effort;
  });
  effort.onchange = () => prefer({ effort: effort.value });
}
