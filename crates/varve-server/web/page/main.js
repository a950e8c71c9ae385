// Starts the page, and switches between its views and themes.

import { keepModel, showChat, startChat } from "./chat/view.js";
import { showSnippets, startConnect } from "./connect.js";
import { find, icon, messageOf, notify } from "./dom.js";
import { startModels } from "./models.js";
import { showMonitor, startMonitor, watchModel } from "./monitor/view.js";
import { onPreferences, prefer, preferences } from "./preferences.js";
import { startSession } from "./session.js";

/** @type {Record<string, () => unknown>} What each view does when it comes into sight. */
const VIEWS = { chat: showChat, monitor: showMonitor, connect: showSnippets };

function showView() {
  const current = Object.keys(VIEWS).find((name) => location.hash === `#${name}`) ?? "chat";
  for (const name of Object.keys(VIEWS)) {
    find(`view-${name}`).hidden = name !== current;
    const link = document.querySelector(`nav a[href="#${name}"]`);
    if (link) link.ariaCurrent = name === current ? "page" : null;
  }
  // The arrow keys scroll what has the focus.
  find(`view-${current}`).focus();
  VIEWS[current]?.();
}

/**
 * PageUp and PageDown scroll the view, wherever the focus is, unless that is in something with its own use for them.
 * @param {KeyboardEvent} event
 */
function turnPage(event) {
  const direction = { PageUp: -1, PageDown: 1 }[event.key];
  const { target } = event;
  if (!direction || event.ctrlKey || !(target instanceof Element) || target.closest("dialog, select, #sidebar")) return;
  if (target instanceof HTMLTextAreaElement && target.scrollHeight > target.clientHeight) return;
  event.preventDefault();
  const scroller = document.querySelector(".sheet:not([hidden])") ?? find("scroller");
  scroller.scrollBy(0, 0.85 * direction * scroller.clientHeight);
}

function switchTheme() {
  const isDark = preferences.theme ? preferences.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  prefer({ theme: isDark ? "light" : "dark" });
}

// Whatever fails without a place of its own to say so, such as full storage, says so here.
addEventListener("unhandledrejection", (event) => notify(messageOf(event.reason), "error"));
addEventListener("error", (event) => notify(event.message, "error"));

for (const button of document.querySelectorAll("button")) {
  if (button.dataset.icon) button.prepend(icon(/** @type {import("./dom.js").Icon} */ (button.dataset.icon)));
  if (button.ariaLabel) button.title = button.ariaLabel;
}
onPreferences(() => {
  document.documentElement.dataset.theme = preferences.theme;
});
find("theme").onclick = switchTheme;
addEventListener("hashchange", showView);
addEventListener("keydown", turnPage);
startModels(() => {
  keepModel();
  watchModel();
});
startMonitor();
startConnect();
startChat();
startSession();
showView();
