// One message on the screen.

import { copyButton, element, fill, iconButton, progressBar, submitOnEnter, textButton, update } from "../dom.js";
import { count, counted, duration, percent, rate } from "../format.js";
import { modelNamed } from "../session.js";
import { UNFINISHED } from "./answer.js";
import { attachmentChip, readAttachments, removableChips } from "./attachments.js";
import { Markdown } from "./markdown.js";

/**
 * @typedef {import("./chats.js").Message} Message
 * @typedef {import("./answer.js").Answer} Answer
 *
 * @typedef {object} Actions
 * @property {(message: Message, text: string, attachments: Message["attachments"]) => void} edit
 * @property {(message: Message) => void} regenerate
 * @property {(message: Message) => void} turnTo
 * @property {(message: Message) => [string, () => unknown][]} waysOut From a full context, each with its label.
 */

/** @param {Message} message */
function factsOf({ model, figures, omitted, hasFailed }) {
  const { tokens = 0, rate: speed = null, used = 0, context = 0 } = figures ?? {};
  const facts = [
    model,
    speed !== null && `${rate(speed)} tok/s`,
    figures && `${counted(tokens, "token")} · context ${count(used)} of ${count(context)} (${percent(used, context)})`,
    omitted && !hasFailed && `${counted(omitted, "older message")} left out`,
  ];
  return facts.filter(Boolean).join(" · ");
}

/** @param {Answer} answer */
function waiting({ progress, message }) {
  if (!progress) {
    const model = modelNamed(message.model);
    const isQueued = model && model.running > 0 && model.waiting > 0;
    return progressBar(isQueued ? "Waiting for other requests" : "Waiting for the model", 0, 0);
  }
  const { cache, processed, total, time_ms: milliseconds } = progress;
  const secondsLeft = ((total - processed) / (processed - cache)) * (milliseconds / 1000);
  const left = Number.isFinite(secondsLeft) && secondsLeft >= 1 ? `, about ${duration(secondsLeft)} left` : "";
  return progressBar(
    `Prefill: ${count(processed)} of ${counted(total, "token")}${left}`,
    processed,
    processed && total,
  );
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
    update(this.#summary, answer && !text ? "Thinking…" : "Thoughts");
    if (this.#thought.open) this.#reasoning.show(reasoning);
    this.#text.show(text);
    if (answer) return update(this.#status, !text && !reasoning && waiting(answer));
    if (this.isWrittenElsewhere && note === UNFINISHED)
      return update(this.#status, element("p", "quiet", "Another tab is writing this answer…"));
    const offers = this.actions.waysOut(this.message).map(([label, act]) => textButton(label, act));
    update(
      this.#status,
      note && element("p", hasFailed ? "error" : "quiet", note),
      offers.length > 0 && element("div", "offers", ...offers),
    );
  }

  /**
   * Brings it into sight as the result of a search.
   * @param {import("./search.js").Query} query
   */
  reveal(query) {
    const { text, reasoning } = this.message;
    if (query.hits(text, reasoning) > query.hits(text)) this.#thought.open = true;
    this.node.scrollIntoView();
    this.node.animate({ background: ["var(--well)", "transparent"] }, 2000);
  }

  /**
   * @param {Message[]} versions
   * @param {boolean} isFrozen While an answer runs, the conversation must stay as it is.
   */
  showFooter(versions, isFrozen) {
    const { message, actions } = this;
    const index = versions.indexOf(message);
    const facts = factsOf(message);
    // Rebuilding takes the focus away and swallows a click, and saves redraw the chat every few seconds.
    const state = JSON.stringify([index, versions.length, isFrozen, facts]);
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
        ? button("edit", "Edit", message, () => this.showEditor())
        : button("redo", "Regenerate", message, actions.regenerate),
      facts && element("span", "figures", facts),
    );
  }

  #showQuestion() {
    this.isEditing = false;
    const { text, attachments } = this.message;
    const chips = attachments.map((attachment) => attachmentChip(attachment));
    fill(this.#body, element("ul", "attachments", ...chips), text && element("p", "plain", text));
  }

  showEditor() {
    this.isEditing = true;
    const field = element("textarea", { value: this.message.text, ariaLabel: "Edited message", rows: 3 });
    const chips = element("ul", "attachments");
    let { attachments } = this.message;
    const setAttachments = (/** @type {typeof attachments} */ list) => {
      attachments = list;
      fill(chips, ...removableChips(list, setAttachments));
    };
    const picker = element("input", { type: "file", multiple: true, hidden: true });
    picker.onchange = async () => {
      const added = await readAttachments(picker.files);
      picker.value = "";
      setAttachments([...attachments, ...added]);
    };
    const close = () => {
      this.#showQuestion();
      this.node.focus();
    };
    const buttons = [
      iconButton("clip", "Add files", () => picker.click()),
      element("button", { type: "button", className: "end", onclick: close }, "Cancel"),
      element("button", "primary", "Send again"),
    ];
    const form = element("form", {}, chips, field, picker, element("div", "row", ...buttons));
    form.onsubmit = (event) => {
      event.preventDefault();
      if (field.value.trim() || attachments.length > 0) this.actions.edit(this.message, field.value, attachments);
    };
    form.onkeydown = (event) => {
      if (event.key !== "Escape") return;
      event.preventDefault();
      close();
    };
    field.onkeydown = (event) => submitOnEnter(event, form);
    setAttachments(attachments);
    fill(this.#body, form);
    field.focus();
  }
}
