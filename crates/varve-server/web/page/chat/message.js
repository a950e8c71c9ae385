// One message on the screen.

import { copyButton, element, fill, iconButton, progressBar, submitOnEnter } from "../dom.js";
import { count, percent, rate } from "../format.js";
import { UNFINISHED } from "./answer.js";
import { attachmentChip } from "./attachments.js";
import { Markdown } from "./markdown.js";

/**
 * @typedef {import("./chats.js").Message} Message
 * @typedef {import("./answer.js").Answer} Answer
 *
 * @typedef {object} Actions
 * @property {(message: Message, text: string) => void} edit
 * @property {(message: Message) => void} regenerate
 * @property {(message: Message) => void} turnTo
 */

/** @param {import("./chats.js").Figures} figures */
function figuresText({ tokens, rate: speed, used, context }) {
  const pace = speed === null ? "" : `${rate(speed)} tok/s · `;
  return `${pace}${count(tokens)} tokens · context ${count(used)} of ${count(context)} (${percent(used, context)})`;
}

/** @param {Answer["progress"]} progress */
function waiting(progress) {
  if (!progress) return progressBar("Waiting for the model", 0, 0);
  const { processed, total } = progress;
  return progressBar(`Prefill: ${count(processed)} of ${count(total)} tokens`, processed, total);
}

export class MessageView {
  isEditing = false;
  /** Whether another tab is writing this answer. */
  isWrittenElsewhere = false;
  #text = new Markdown();
  #reasoning = new Markdown();
  #summary = element("summary");
  #thought = element("details", "thought", this.#summary, this.#reasoning.node);
  #body = element("div", "body");
  #status = element("div");
  #footer = element("footer");
  #footerState = "";

  /**
   * @param {Message} message
   * @param {Actions} actions
   */
  constructor(message, actions) {
    this.message = message;
    this.actions = actions;
    const isUsers = message.role === "user";
    const properties = { className: `message ${message.role}`, ariaLabel: isUsers ? "You" : "The model", tabIndex: -1 };
    this.node = element("article", properties, this.#body, this.#status, this.#footer);
    if (isUsers) this.#showQuestion();
    else fill(this.#body, this.#thought, this.#text.node);
    // Folded reasoning is not parsed.
    this.#thought.ontoggle = () => this.#reasoning.show(message.reasoning);
  }

  /** @param {Answer} [answer] Given while this message is being written. */
  showText(answer) {
    const { role, text, reasoning, note, hasFailed } = this.message;
    if (role === "user") return;
    this.node.ariaBusy = String(Boolean(answer));
    this.#thought.hidden = !reasoning.trim();
    this.#summary.textContent = answer && !text ? "Thinking…" : "Thoughts";
    if (this.#thought.open) this.#reasoning.show(reasoning);
    this.#text.show(text);
    if (answer) fill(this.#status, !text && !reasoning && waiting(answer.progress));
    else if (this.isWrittenElsewhere && note === UNFINISHED)
      fill(this.#status, element("p", "quiet", "Another tab is writing this answer…"));
    else fill(this.#status, note && element("p", hasFailed ? "error" : "quiet", note));
  }

  /**
   * @param {Message[]} versions
   * @param {boolean} isFrozen While an answer runs, the conversation must stay as it is.
   */
  showFooter(versions, isFrozen) {
    const { message, actions } = this;
    const index = versions.indexOf(message);
    // Rebuilding takes the focus away and swallows a click, and saves redraw the chat every few seconds.
    const state = JSON.stringify([index, versions.length, isFrozen, message.figures]);
    if (state === this.#footerState) return;
    this.#footerState = state;
    /**
     * @param {import("../dom.js").Icon} icon
     * @param {string} label
     * @param {Message | undefined} target
     * @param {(target: Message) => void} act
     */
    const button = (icon, label, target, act) =>
      Object.assign(
        iconButton(icon, label, () => target && act(target)),
        { disabled: isFrozen || !target },
      );
    const pager = [
      button("left", "Previous version", versions[index - 1], actions.turnTo),
      element("span", {}, `${index + 1} / ${versions.length}`),
      button("right", "Next version", versions[index + 1], actions.turnTo),
    ];
    fill(
      this.#footer,
      ...(versions.length > 1 ? pager : []),
      copyButton("Copy message", () => message.text),
      message.role === "user"
        ? button("edit", "Edit", message, () => this.#showEditor())
        : button("redo", "Regenerate", message, actions.regenerate),
      message.figures && element("span", "figures", figuresText(message.figures)),
    );
  }

  #showQuestion() {
    this.isEditing = false;
    const { text, attachments } = this.message;
    const chips = attachments.map((attachment) => attachmentChip(attachment));
    fill(this.#body, element("ul", "attachments", ...chips), text && element("p", "plain", text));
  }

  #showEditor() {
    this.isEditing = true;
    const field = element("textarea", { value: this.message.text, ariaLabel: "Edited message", rows: 3 });
    const close = () => {
      this.#showQuestion();
      this.node.focus();
    };
    const cancel = element("button", { type: "button", className: "end", onclick: close }, "Cancel");
    const form = element("form", {}, field, element("div", "row", cancel, element("button", "primary", "Send again")));
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!field.value.trim() && this.message.attachments.length === 0) return;
      this.actions.edit(this.message, field.value);
    };
    field.onkeydown = (event) => (event.key === "Escape" ? close() : submitOnEnter(event, form));
    fill(this.#body, form);
    field.focus();
  }
}
