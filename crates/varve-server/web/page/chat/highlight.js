// Code blocks. Colouring is by comments, strings, numbers and words, which serves most languages alike.

import { copyButton, element } from "../dom.js";

/** Longer code is left plain. */
const MAX_CHARACTERS = 100_000;

const SLASHES = String.raw`\/\/.*|\/\*[^]*?(?:\*\/|$)`;
const HASH = String.raw`(?<!\S)#.*`;
const DOUBLE = String.raw`"(?:\\[^]|[^"\\\n])*"?`;
const SINGLE = String.raw`(?<!\w{3})'(?:\\[^]|[^'\\\n])*'`;
const QUOTES = `${DOUBLE}|${SINGLE}`;
/** Where a lone apostrophe starts a lifetime or a type variable. */
const CHARACTERS = String.raw`${DOUBLE}|'(?:\\.[^']{0,8}|[^'\\])'`;
const COMMON =
  "break case class const continue default do else enum false finally for if import in new null return static switch this throw true try catch void while";

/**
 * @param {string} names
 * @param {string} comment
 * @param {string} string
 * @param {string} keywords
 */
function family(names, comment, string, keywords) {
  const number = String.raw`\b\d[\w]*(?:\.\d\w*)?`;
  const pattern = new RegExp(String.raw`(${comment})|(${string})|(${number})|[A-Za-z_$][\w$]*(?=(!?\()?)`, "g");
  return { names: names.split(" "), pattern, keywords: new Set(keywords.split(" ")) };
}

const FAMILIES = [
  family(
    "rust rs",
    SLASHES,
    CHARACTERS,
    "as async await break const continue crate dyn else enum false fn for if impl in let loop match mod move mut pub ref return self Self static struct super trait true type unsafe use where while",
  ),
  family(
    "c h cpp c++ cuda cu java csharp cs c# zig",
    SLASHES,
    CHARACTERS,
    `${COMMON} auto bool boolean char constexpr define double extends final float implements include inline int interface long namespace nullptr override package private protected public sizeof struct template typedef typename unsigned using var virtual`,
  ),
  family(
    "javascript js jsx typescript ts tsx go kotlin swift php dart scala",
    SLASHES,
    `${QUOTES}|\`[^\`]*\`?`,
    `${COMMON} as async await defer export extends from fun func function go guard instanceof interface let nil of package private public range struct type typeof undefined val var when yield`,
  ),
  family(
    "python py ruby rb r julia",
    HASH,
    `"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|${QUOTES}`,
    "and as assert async await break class continue def del do elif else end except False finally for from function global if import in is lambda nil None not or pass raise return self True try while with yield",
  ),
  family(
    "sh bash shell zsh console powershell ps1 dockerfile makefile",
    HASH,
    QUOTES,
    "case do done elif else esac export fi for function if in local return then while COPY CMD ENV FROM RUN WORKDIR",
  ),
  family("json jsonc", SLASHES, DOUBLE, "false null true"),
  family("toml yaml yml ini", HASH, QUOTES, "false null true"),
  family(
    "sql",
    "--.*",
    QUOTES,
    "AND AS BY CREATE DELETE DESC DISTINCT FROM GROUP HAVING IN INSERT INTO JOIN KEY LEFT LIMIT NOT NULL ON OR ORDER PRIMARY SELECT SET TABLE UPDATE VALUES WHERE WITH",
  ),
  family(
    "lua haskell",
    "--.*",
    QUOTES,
    "and case data do else end false for function if in let local nil not of or return then true where while",
  ),
  family("css scss", String.raw`\/\*[^]*?(?:\*\/|$)`, QUOTES, "important media import"),
  family("html xml svg", "<!--[^]*?(?:-->|$)", `(?<==)(?:${QUOTES})`, ""),
];

/**
 * @param {string} code
 * @param {string} language
 */
function highlight(code, language) {
  const known = FAMILIES.find(({ names }) => names.includes(language.toLowerCase()));
  if (!known || code.length > MAX_CHARACTERS) return code;
  const pieces = new DocumentFragment();
  let done = 0;
  for (const { 0: text, 1: comment, 2: string, 3: number, 4: call, index } of code.matchAll(known.pattern)) {
    const isTag = known.names.includes("xml") && /<\/?$/.test(code.slice(Math.max(0, index - 2), index));
    const word = known.keywords.has(text) || isTag ? "keyword" : call && "call";
    const kind = comment ? "comment" : string ? "string" : number ? "number" : word;
    if (!kind) continue;
    pieces.append(code.slice(done, index), element("span", kind, text));
    done = index + text.length;
  }
  pieces.append(code.slice(done));
  return pieces;
}

/**
 * @param {string} code
 * @param {string} language
 * @param {string} title
 */
export function codeBlock(code, language, title = language) {
  return element(
    "figure",
    "code",
    element(
      "figcaption",
      {},
      element("span", {}, title),
      copyButton(`Copy ${title || "code"}`, () => code),
    ),
    element("pre", { tabIndex: 0 }, element("code", {}, highlight(code.replace(/\n$/, ""), language))),
  );
}
