// Builds a formula from the server's tree of MathML. Browsers implement only MathML Core, so the few features that KaTeX
// uses beyond it are given here, or in `markdown.css`.

import { element } from "../dom.js";

/** @typedef {string | [string, Record<string, string>, ...any[]]} Tree */

const NAMESPACE = "http://www.w3.org/1998/Math/MathML";
const TAGS =
  /^m(enclose|frac|i|n|o|over|padded|phantom|root|row|space|sqrt|style|sub|subsup|sup|table|td|text|tr|under|underover)$/;
/** Those that only lay out. No other attribute is set. */
const ATTRIBUTES = new Set(
  (
    "accent accentunder depth displaystyle fence height largeop linebreak linethickness lspace mathcolor mathsize " +
    "mathvariant maxsize minsize movablelimits notation rspace scriptlevel separator stretchy voffset width"
  ).split(" "),
);
const FUNCTION_APPLICATION = "\u2061";
/**
 * Unicode's alphabets for the variants that no style can give: the code point of A, which the small letters follow, and
 * the letters that were encoded earlier and lie elsewhere.
 * @type {Record<string, [number, Record<string, string>]>}
 */
const ALPHABETS = {
  "double-struck": [0x1d538, { C: "ℂ", H: "ℍ", N: "ℕ", P: "ℙ", Q: "ℚ", R: "ℝ", Z: "ℤ", 1: "𝟙" }],
  fraktur: [0x1d504, { C: "ℭ", H: "ℌ", I: "ℑ", R: "ℜ", Z: "ℨ" }],
  script: [0x1d49c, { B: "ℬ", E: "ℰ", F: "ℱ", H: "ℋ", I: "ℐ", L: "ℒ", M: "ℳ", R: "ℛ", e: "ℯ", g: "ℊ", o: "ℴ" }],
};
const LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/**
 * @param {string} text
 * @param {string} variant
 */
function inAlphabet(text, variant) {
  const alphabet = ALPHABETS[variant];
  if (!alphabet) return text;
  const [first, others] = alphabet;
  const convert = (/** @type {string} */ letter) =>
    others[letter] ?? (LETTERS.includes(letter) ? String.fromCodePoint(first + LETTERS.indexOf(letter)) : letter);
  return [...text].map(convert).join("");
}

/**
 * Gives each cell its column's alignment and its lines, as classes.
 * @param {Element} table
 * @param {Record<string, string>} attributes Lists with an entry for each column or row, of which the last repeats.
 */
function styleCells(table, { columnalign, columnlines, rowlines, columnspacing }) {
  const entry = (/** @type {string | undefined} */ list, /** @type {number} */ index) =>
    list?.split(" ")[index] ?? list?.split(" ").at(-1) ?? "none";
  table.classList.toggle("tight", columnspacing?.startsWith("0em") ?? false);
  [...table.children].forEach((row, down) => {
    [...row.children].forEach((cell, across) => {
      cell.classList.add(`align-${entry(columnalign, across)}`);
      cell.classList.toggle("line-left", across > 0 && entry(columnlines, across - 1) !== "none");
      cell.classList.toggle("line-above", down > 0 && entry(rowlines, down - 1) !== "none");
    });
  });
}

/**
 * Gives an operator the spacing that TeX would, where that depends on its neighbour.
 * @param {Element} before
 * @param {Element} node
 */
function space(before, node) {
  if (before.nodeName !== "mo") return;
  // There is a thin space in "sin x", and none in "sin(x)".
  if (before.textContent === FUNCTION_APPLICATION && !node.textContent?.startsWith("("))
    before.setAttribute("rspace", "0.17em");
  // The minus in "= -1" is a sign.
  if (/^[−+±]$/.test(node.textContent ?? "") && /^[=≈≠<>≤≥([,]$/.test(before.textContent ?? ""))
    node.setAttribute("form", "prefix");
}

/**
 * @param {Tree} tree
 * @param {string} variant The parent's.
 * @returns {Element | Text}
 */
function build(tree, variant = "") {
  if (typeof tree === "string") return new Text(inAlphabet(tree, variant));
  const [tag, attributes, ...branches] = tree;
  const children = branches.map((branch) => build(branch, attributes.mathvariant));
  const mark = children[1]?.textContent ?? "";
  // Fonts draw a prime raised already, and few can stretch a bar.
  if (tag === "msup" && /^′+$/.test(mark)) return mathElement("mrow", ...children);
  if (["mover", "munder"].includes(tag) && mark === "‾") {
    const barred = mathElement("mrow", ...children.slice(0, 1));
    barred.classList.add(tag === "mover" ? "overline" : "underline");
    return barred;
  }
  // Such a width is an increase. A browser would take it for the whole, and cut off the label of an arrow.
  if (attributes.width?.startsWith("+")) return mathElement("mrow", ...children);
  const node = mathElement(TAGS.test(tag) ? tag : "mrow", ...children);
  for (const [name, value] of Object.entries(attributes)) if (ATTRIBUTES.has(name)) node.setAttribute(name, value);
  for (const child of node.children) if (child.previousElementSibling) space(child.previousElementSibling, child);
  if (tag === "mtable") styleCells(node, attributes);
  return node;
}

/**
 * @param {string} tag
 * @param {Node[]} children
 */
function mathElement(tag, ...children) {
  const node = document.createElementNS(NAMESPACE, tag);
  node.append(...children);
  return node;
}

/**
 * @param {Tree[]} trees
 * @param {string} source
 * @param {boolean} isDisplay
 */
export function formula(trees, source, isDisplay) {
  const parts = trees
    .map((tree) => build(tree))
    .flatMap((node) => (node.nodeName === "mrow" ? [...node.childNodes] : node));
  // MathML Core breaks no line, so each that `\\` ends is an element of its own.
  const lines = [mathElement("math")];
  for (const part of parts) {
    if (part instanceof Element && part.getAttribute("linebreak") === "newline") lines.push(mathElement("math"));
    else lines.at(-1)?.append(part);
  }
  if (isDisplay) for (const line of lines) line.setAttribute("display", "block");
  return element("span", { className: isDisplay ? "formula display" : "formula", title: source }, ...lines);
}
