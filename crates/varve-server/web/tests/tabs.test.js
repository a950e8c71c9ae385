// The page loses nothing: not to a second tab, a double click, a reload or an upgrade.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, before, test } from "node:test";
import {
  button,
  ENDLESS,
  file,
  finished,
  grown,
  holdNextAnswer,
  importChats,
  KEY,
  send,
  startBrowser,
  startServer,
  unlock,
  visit,
} from "./harness.js";

/** @typedef {import("playwright-core").Page} Page */

let browser;
let server;
before(async () => {
  browser = await startBrowser();
  server = await startServer();
});
after(() => Promise.all([browser?.close(), server?.kill()]));

/**
 * Opens another tab of the same profile.
 * @param {Page} first
 * @returns {Promise<Page>}
 */
async function secondTab(first) {
  const page = await first.context().newPage();
  await page.goto(server.url.href);
  await unlock(page, KEY);
  await page.locator(".dot.ready").waitFor();
  return page;
}

/**
 * @param {Page} page
 * @returns {Promise<import("../page/chat/chats.js").Chat[]>}
 */
function storedChats(page) {
  return page.evaluate(async () => {
    const result = (request) =>
      new Promise((resolve) => request.addEventListener("success", () => resolve(request.result)));
    const database = await result(indexedDB.open("varve", 1));
    return result(database.transaction("chats").objectStore("chats").getAll());
  });
}

test("a message from one tab and an answer that streams in another are both kept, and shown in both", async (t) => {
  const { page: a } = await visit(t, browser, server);
  const b = await secondTab(a);
  await holdNextAnswer(a, "Slow words");
  await send(a, "From A");
  await button(b, "From A").click();
  await b.locator(".assistant", { hasText: "Slow words" }).getByText("Another tab is writing").waitFor();
  await send(b, "From B");
  await (await finished(b)).getByText("12 tokens").waitFor();
  await a.locator(".assistant", { hasText: "12 tokens" }).waitFor();
  await button(a, "Stop").click();
  await b.getByText("Stopped.").waitFor();
  await a.reload();
  for (const page of [a, b]) {
    await page.locator(".assistant", { hasText: "12 tokens" }).waitFor();
    const texts = await page.locator(".message").allInnerTexts();
    assert.match(texts.join("|"), /^From A\s*\|Slow words\s+Stopped.\s*Silt\|From B\s*\|.*12 tokens/s);
  }
});

test("two tabs that write before they hear of each other keep both branches", async (t) => {
  const { page: a } = await visit(t, browser, server);
  await send(a, "Shared");
  await finished(a);
  // B hears nothing of A's changes, like a tab that the browser has frozen.
  await a.evaluate(() => {
    BroadcastChannel.prototype.postMessage = () => {};
  });
  const b = await secondTab(a);
  await button(b, "Shared").click();
  await send(a, "Only A");
  await finished(a);
  await send(b, "Only B");
  await finished(b);
  for (const page of [a, b]) await page.locator(".user", { hasText: "Only B" }).getByText("/ 2").waitFor();
  const [{ messages }] = await storedChats(a);
  assert.deepEqual(
    messages.map(({ parent }) => parent),
    [-1, 0, 1, 2, 1, 4],
  );
  assert.deepEqual([messages[2].text, messages[4].text], ["Only A", "Only B"]);
  assert.deepEqual([messages[3].figures.tokens, messages[5].figures.tokens], [12, 12]);
});

test("a chat that is deleted while another tab answers stays deleted, until the deletion is undone", async (t) => {
  const tab = await visit(t, browser, server);
  const a = tab.page;
  const b = await secondTab(a);
  tab.overrides = ENDLESS;
  await send(a, "Doomed");
  await grown(a, 0);
  await button(b, "Doomed").hover();
  await button(b, "Delete Doomed").click();
  await a.getByText("No chats yet.").waitFor();
  await finished(a);
  assert.deepEqual(await storedChats(a), []);
  await button(b, "Undo").click();
  await button(a, "Doomed").click();
  await a.locator(".user", { hasText: "Doomed" }).waitFor();
});

test("a tab that misses a deletion does not bring the chat back", async (t) => {
  const { page: a } = await visit(t, browser, server);
  const b = await secondTab(a);
  await b.evaluate(() => {
    BroadcastChannel.prototype.postMessage = () => {};
  });
  await holdNextAnswer(a, "Slow words");
  await send(a, "Doomed");
  await button(b, "Doomed").hover();
  await button(b, "Delete Doomed").click();
  await a.getByText("No chats yet.").waitFor();
  assert.deepEqual(await storedChats(a), []);
});

test("settings from two tabs merge, even while a dialog is open", async (t) => {
  const { page: a, sent } = await visit(t, browser, server);
  const b = await secondTab(a);
  await button(a, "Settings").click();
  await a.getByLabel("Temperature").fill("0.5");
  await b.getByLabel("Thinking").selectOption("low");
  await button(b, "Switch between light and dark").click();
  await button(b, "Settings").click();
  await b.getByLabel("System prompt").fill("Be brief.");
  await b.getByLabel("Top k").fill("7");
  await button(b, "Save").click();
  await a.waitForFunction(() => document.getElementById("system").value === "Be brief.");
  await button(a, "Save").click();
  await a.locator("html[data-theme=dark]").waitFor();
  assert.equal(await a.getByLabel("Thinking").inputValue(), "low");
  for (const page of [a, b]) {
    await send(page, "Hello");
    await finished(page);
    const { messages, temperature, top_k, reasoning_effort } = sent.at(-1);
    assert.deepEqual([messages[0].content, temperature, top_k, reasoning_effort], ["Be brief.", 0.5, 7, "low"]);
  }
});

test("a double click deletes one chat", async (t) => {
  const { page } = await visit(t, browser, server);
  for (const text of ["Older", "Newer"]) {
    await button(page, "New chat").click();
    await send(page, text);
    await finished(page);
  }
  await button(page, "Newer").hover();
  await button(page, "Delete Newer").dblclick({ delay: 50 });
  await button(page, "Undo").waitFor();
  assert.deepEqual(
    (await storedChats(page)).map(({ title }) => title),
    ["Older"],
  );
});

test("a reload keeps the unsent text and files, and not those that were sent", async (t) => {
  const { page, sent } = await visit(t, browser, server);
  await page.locator("#draft").fill("Half a\nthought");
  await page.locator("#attach-file").setInputFiles(file("notes.txt", "silt"));
  await page.getByText("notes.txt").waitFor();
  await page.reload();
  await page.locator(".dot.ready").waitFor();
  await button(page, "Send").click();
  await finished(page);
  assert.equal(sent[0].messages[0].content, '<file name="notes.txt">\nsilt\n</file>\n\nHalf a\nthought');
  await page.reload();
  await page.locator(".user").waitFor();
  assert.equal(await page.locator("#draft").inputValue(), "");
  assert.equal(await page.locator("#attachments li").count(), 0);
});

test("a rename and another tab's message are both kept", async (t) => {
  const { page: a } = await visit(t, browser, server);
  await send(a, "Shared");
  await finished(a);
  const b = await secondTab(a);
  await button(b, "Shared").click();
  // B hears nothing of the rename.
  await a.evaluate(() => {
    BroadcastChannel.prototype.postMessage = () => {};
  });
  await button(a, "Shared").hover();
  await button(a, "Rename Shared").click();
  await a.keyboard.type("Renamed\n");
  await button(a, "Renamed").waitFor();
  await send(b, "More");
  await finished(b);
  await button(b, "Renamed").waitFor();
  const [{ title, messages }] = await storedChats(b);
  assert.deepEqual([title, messages.length], ["Renamed", 4]);
});

test("a reload keeps all of an answer that was shown", async (t) => {
  const { page } = await visit(t, browser, server);
  // With the clock stopped, no periodic save can come first.
  await page.evaluate(() => {
    window.setInterval = () => 0;
  });
  await holdNextAnswer(page, "The");
  await send(page, "Go on");
  await grown(page, 0);
  await storedChats(page);
  await page.evaluate(() => window.say(" last words"));
  await page.getByText("The last words").waitFor();
  assert.doesNotMatch((await storedChats(page))[0].messages[1].text, /last/);
  await page.reload();
  await page.locator(".assistant", { hasText: "The last words" }).getByText("The page was closed").waitFor();
  assert.equal((await storedChats(page))[0].messages[1].text, "The last words");
});

test("chats that release 0.1.0 exported are imported whole", async (t) => {
  const { chats } = JSON.parse(readFileSync(new URL("storage-0.1.0.json", import.meta.url), "utf8"));
  const { page } = await visit(t, browser, server);
  await importChats(page, ...chats);
  assert.deepEqual(await storedChats(page), chats);
  await button(page, "First").click();
  await page.locator(".user", { hasText: "notes.txt" }).getByText("7 B").waitFor();
});

test("chats and preferences that release 0.1.0 stored open whole, and go on", async (t) => {
  const old = JSON.parse(readFileSync(new URL("storage-0.1.0.json", import.meta.url), "utf8"));
  const { page, sent } = await visit(t, browser, server);
  await page.evaluate(async ({ chats, preferences }) => {
    localStorage.setItem("varve.preferences.1", preferences);
    const request = indexedDB.open("varve", 1);
    await new Promise((resolve) => request.addEventListener("success", resolve));
    const transaction = request.result.transaction("chats", "readwrite");
    for (const chat of chats) transaction.objectStore("chats").put(chat);
    await new Promise((resolve) => transaction.addEventListener("complete", resolve));
  }, old);
  await page.reload();
  await page.locator("html[data-theme=dark] .dot.ready").waitFor();
  const [download] = await Promise.all([page.waitForEvent("download"), button(page, "Export").click()]);
  assert.deepEqual(JSON.parse(readFileSync(await download.path(), "utf8")).chats, old.chats);

  await button(page, "First").click();
  await page.locator(".user", { hasText: "Second" }).getByText("2 / 2").waitFor();
  await send(page, "Third");
  await finished(page);
  const { messages, temperature, reasoning_effort } = sent[0];
  assert.deepEqual([messages[0].content, temperature, reasoning_effort], ["Be brief.", 0, "low"]);
  assert.equal(messages[1].content, '<file name="notes.txt">\nsilt é\n</file>\n\nSecond');
  const isContinued = ({ title }) => title === "First";
  const earlier = old.chats.find(isContinued).messages;
  const stored = (await storedChats(page)).find(isContinued).messages;
  assert.deepEqual(stored.slice(0, -2), earlier);
  assert.equal(stored.at(-2).text, "Third");
});
