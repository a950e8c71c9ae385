// The Connect view. The server writes the snippets, with the code behind `varve connect`.

import { currentKey, json } from "./api.js";
import { codeBlock } from "./chat/highlight.js";
import { element, fill, find, messageOf, withCode } from "./dom.js";
import { forModel, onSession, session } from "./session.js";

const shell = find("shell", HTMLSelectElement);

/**
 * What stands already is left alone, and with it a selection.
 * @param {HTMLElement[]} blocks
 */
function show(...blocks) {
  const text = blocks.map((block) => block.textContent).join("");
  if (find("snippets").textContent !== text) fill(find("snippets"), ...blocks);
}

export async function showSnippets() {
  if (find("view-connect").hidden) return;
  if (session.phase !== "ready") {
    return show(element("p", "quiet", "They appear once the server is ready."));
  }
  const url = new URL(".", location.href).href;
  const body = JSON.stringify({ url, key: currentKey(), powershell: shell.value === "powershell" });
  /** @type {{title: string, text: string, warning: string | null}[] | undefined} */
  const snippets = await json(forModel("web/connect"), body).catch((error) => {
    show(element("p", "error", messageOf(error)));
  });
  if (!snippets) return;
  const blocks = snippets.map(({ title, text }) => codeBlock(text, text.startsWith("//") ? "json" : "sh", title));
  const warning = snippets.find((snippet) => snippet.warning)?.warning;
  if (warning) blocks.unshift(element("p", "quiet", ...withCode(`Warning: ${warning}.`)));
  show(...blocks);
}

export function startConnect() {
  shell.value = navigator.userAgent.includes("Windows") ? "powershell" : "posix";
  shell.onchange = showSnippets;
  onSession(showSnippets);
}
