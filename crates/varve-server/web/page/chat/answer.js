// One answer, from its request to its last token.

import { ApiError, stream } from "../api.js";
import { messageOf } from "../dom.js";
import { count, counted } from "../format.js";
import { abilitiesOf, modelNamed, pollSoon, session } from "../session.js";
import { addMessage, conversation } from "./chats.js";
import { nextCut, requestFor } from "./request.js";
import { saveProgress } from "./store.js";

/** @typedef {import("./chats.js").Message} Message */

/** So much of an answer can be lost with its tab. */
const SAVING_MILLISECONDS = 2000;
/** The note of an answer until it ends, which is what a later visit finds if its tab goes first. */
export const UNFINISHED = "The page was closed during this answer.";
/** Carries the id of each answer that is being written, as often as it is saved. */
export const heartbeats = new BroadcastChannel("varve.answers");
/** After this long without a heartbeat, an answer's tab is taken to be closed. */
export const MAX_SILENCE_MILLISECONDS = 3 * SAVING_MILLISECONDS;

/** @param {unknown} error */
function isTooLong(error) {
  return error instanceof ApiError && (error.code === "context_length_exceeded" || error.status === 413);
}

/** @param {unknown} error One that `isTooLong`. */
function tooLongNote(error) {
  const [tokens, limit] =
    messageOf(error)
      .match(/\d+(?= tokens| maximum)/g)
      ?.map(Number) ?? [];
  const cause =
    tokens && limit
      ? `This chat has about ${counted(tokens, "token")}, and the model's context holds ${count(limit)} (--max-context).`
      : "This chat is more than the server takes in one request.";
  return `${cause} Shorten it, or go on: later messages are sent without this one.`;
}

export class Answer {
  /** @type {{cache: number, processed: number, total: number, time_ms: number} | null} Of the prompt; null while the request waits. */
  progress = null;
  #stopper = new AbortController();

  /**
   * Adds an empty answer after the message with the index `parent`.
   * @param {import("./chats.js").Chat} chat
   * @param {number} parent
   * @param {number} omitted How many messages to leave out. Once any are, more follow if the context needs it.
   */
  constructor(chat, parent, omitted) {
    this.chat = chat;
    this.message = addMessage(chat, { parent, role: "assistant", note: UNFINISHED, model: session.model, omitted });
    this.history = conversation(chat).slice(0, -1);
  }

  stop() {
    this.#stopper.abort();
  }

  /**
   * A failure ends up in the message, beside whatever had arrived.
   * @param {() => void} onChange
   */
  async run(onChange) {
    const { chat, message } = this;
    const { signal } = this.#stopper;
    heartbeats.postMessage(message.id);
    const saving = setInterval(() => {
      heartbeats.postMessage(message.id);
      saveProgress(chat);
    }, SAVING_MILLISECONDS);
    try {
      await this.#receive(onChange);
    } catch (error) {
      Object.assign(message, { note: signal.aborted ? "Stopped." : messageOf(error), hasFailed: !signal.aborted });
      if (isTooLong(error)) Object.assign(message, { note: tooLongNote(error), overflow: "prompt" });
    }
    clearInterval(saving);
    this.#revise();
    pollSoon();
  }

  /** @param {() => void} onChange */
  async #receive(onChange) {
    const { history, message } = this;
    const { signal } = this.#stopper;
    const model = message.model ?? "";
    pollSoon();
    // Opening a model's files can take a while, in which Stop must work too.
    const stopped = new Promise((_, reject) => signal.addEventListener("abort", reject));
    const abilities = await Promise.race([abilitiesOf(model), stopped]);
    for (;;) {
      try {
        for await (const chunk of stream("v1/chat/completions", requestFor(history, message, abilities), signal)) {
          this.#take(chunk, modelNamed(model)?.context ?? abilities.context);
          this.#revise();
          onChange();
        }
        return;
      } catch (error) {
        const cut = isTooLong(error) && message.omitted && nextCut(history, message.omitted);
        if (!cut) throw error;
        message.omitted = cut;
      }
    }
  }

  #revise() {
    this.message.revision = (this.message.revision ?? 0) + 1;
  }

  /**
   * @param {any} chunk
   * @param {number} context
   */
  #take({ choices: [choice], prompt_progress: progress, usage, timings }, context) {
    const { message } = this;
    this.progress = progress ?? this.progress;
    message.text += choice?.delta.content ?? "";
    message.reasoning += choice?.delta.reasoning_content ?? "";
    if (choice?.finish_reason) message.note = choice.finish_reason === "length" ? "Cut off at the token limit." : "";
    if (!usage) return;
    const { completion_tokens: tokens, total_tokens: used } = usage;
    message.figures = { tokens, rate: timings.predicted_per_second, used: Math.min(used, context), context };
    if (message.note && used >= context)
      Object.assign(message, { note: "Cut off, as the context is full (--max-context).", overflow: "answer" });
  }
}
