// Shows Markdown, which the server parses into a tree. Where it cannot, the text is shown as it is.

import { json } from "../api.js";
import { element, pause } from "../dom.js";
import { session } from "../session.js";
import { codeBlock } from "./highlight.js";
import { formula } from "./maths.js";

/**
 * @typedef {object} Attributes
 * @property {string} [href]
 * @property {boolean} [is_image]
 * @property {string} [language]
 * @property {number} [start]
 * @property {string} [align]
 * @property {string} [source] A formula's.
 * @property {boolean} [is_display]
 *
 * @typedef {string | [string, Attributes, ...any[]]} Tree
 */

/** @type {(keyof HTMLElementTagNameMap)[]} Any other tag becomes a `span`. */
const TAGS = [
  "blockquote",
  "br",
  "code",
  "del",
  "em",
  "h1",
  "h2",
  "h3",
  "h4",
  "h5",
  "h6",
  "hr",
  "li",
  "p",
  "strong",
  "td",
  "th",
  "tr",
  "ul",
];

/**
 * @param {Tree} tree
 * @returns {Node}
 */
function build(tree) {
  if (typeof tree === "string") return new Text(tree);
  const [tag, { href, is_image: isImage, language, start, align, source, is_display: isDisplay }, ...branches] = tree;
  if (tag === "pre") return codeBlock(branches.join(""), language ?? "");
  if (tag === "math") return formula(branches, source ?? "", isDisplay ?? false);
  if (tag === "tex") return element("span", "tex", branches.join(""));
  const children = new DocumentFragment();
  for (const branch of branches) children.append(build(branch));
  switch (tag) {
    case "a":
      return element(
        "a",
        { href, title: href, target: "_blank", rel: "noopener noreferrer" },
        isImage && "Image: ",
        children,
      );
    case "ol":
      return element("ol", { start }, children);
    case "table":
      return element("div", "table", element("table", {}, children));
    default:
      return element(TAGS.find((known) => known === tag) ?? "span", align ?? {}, children);
  }
}

/** Even with every character escaped, so many stay within the server's limit for a request. */
const BATCH_CHARACTERS = 100_000;
/** @type {{texts: string[], length: number, trees: Promise<Tree[][]>} | null} The request that is still taking texts. */
let batch = null;

/**
 * Texts that are given in one go, as when a chat opens, share their requests.
 * @param {string} text
 * @returns {Promise<Tree[] | undefined>}
 */
async function parse(text) {
  if (text.length > BATCH_CHARACTERS) return json("web/markdown", text);
  if (!batch || batch.length + text.length > BATCH_CHARACTERS) {
    /** @type {string[]} */
    const texts = [];
    const send = () => {
      batch = null;
      return json("web/markdown/batch", JSON.stringify({ texts }));
    };
    batch = { texts, length: 0, trees: Promise.resolve().then(send) };
  }
  batch.length += text.length;
  const index = batch.texts.push(text) - 1;
  return (await batch.trees)[index];
}

export class Markdown {
  node = element("div", "markdown");
  #text = "";
  /** @type {string | null} The text that was last sent to be parsed. */
  #parsed = null;
  /** @type {string[]} Each shown block's tree. */
  #blocks = [];
  #isBusy = false;

  /**
   * May be called for every token: only the latest text is parsed, a few times a second.
   * @param {string} text
   */
  async show(text) {
    this.#text = text;
    if (this.#blocks.length === 0 && this.#parsed !== text) this.#showPlainly();
    if (this.#isBusy) return;
    this.#isBusy = true;
    while (this.#text && this.#parsed !== this.#text) {
      const parsed = this.#text;
      const blocks = session.phase === "ready" && (await parse(parsed).catch(() => null));
      if (!blocks) {
        this.#showPlainly();
        break;
      }
      this.#parsed = parsed;
      this.#showBlocks(blocks);
      await pause(80 + parsed.length / 200);
    }
    this.#isBusy = false;
  }

  #showPlainly() {
    [this.#blocks, this.#parsed] = [[], null];
    this.node.replaceChildren(...(this.#text ? [element("p", "plain", this.#text)] : []));
  }

  /**
   * Blocks that have not changed stay, and with them the selection and the focus.
   * @param {Tree[]} trees
   */
  #showBlocks(trees) {
    const blocks = trees.map((tree) => JSON.stringify(tree));
    let kept = 0;
    while (kept < blocks.length && blocks[kept] === this.#blocks[kept]) kept++;
    while (this.node.childNodes.length > kept) this.node.lastChild?.remove();
    for (const tree of trees.slice(kept)) this.node.append(build(tree));
    this.#blocks = blocks;
  }
}
