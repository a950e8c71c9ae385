import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { after, before, test } from "node:test";
import {
  button,
  chatOf,
  ENDLESS,
  exportOf,
  file,
  finished,
  grown,
  importChats,
  KEY,
  send,
  startBrowser,
  startServer,
  unlock,
  VARVE,
  visit,
} from "./harness.js";

let browser;
let server;
before(async () => {
  browser = await startBrowser();
  server = await startServer();
});
after(() => Promise.all([browser?.close(), server?.kill()]));

async function copied(page, copier) {
  await page.evaluate(() => navigator.clipboard.writeText("nothing yet"));
  await copier.click();
  return page.evaluate(async () => {
    while ((await navigator.clipboard.readText()) === "nothing yet");
    return navigator.clipboard.readText();
  });
}

test("a wrong key is refused, and the right one is asked for once", async (t) => {
  const { page } = await visit(t, browser, server, { key: "wrong" });
  await page.getByText("does not know this key").waitFor();
  assert(await page.locator("#send").isDisabled());
  await unlock(page, KEY);
  await page.getByRole("heading", { name: "Silt" }).waitFor();
  await page.reload();
  await page.locator(".dot.ready").waitFor();
  assert(await page.locator("#key-dialog").isHidden());
});

test("an answer streams, stops, and is still there after a reload", async (t) => {
  const tab = await visit(t, browser, server);
  const { page } = tab;
  tab.overrides = ENDLESS;
  await send(page, "Tell me of lakes");
  await grown(page, await grown(page, 0));
  await page.keyboard.press("Escape");
  const answer = await finished(page);
  await answer.getByText("Stopped.").waitFor();
  await server.awaitLog("finish=abandoned");

  const text = await copied(page, answer.getByLabel("Copy message"));
  await page.reload();
  await page.locator(".user", { hasText: "Tell me of lakes" }).waitFor();
  await answer.getByText("Stopped.").waitFor();
  assert.equal(await copied(page, answer.getByLabel("Copy message")), text);
});

test("settings and files reach the server, and editing and regenerating lose nothing", async (t) => {
  const { page, sent } = await visit(t, browser, server);
  await button(page, "Settings").click();
  await page.getByLabel("System prompt").fill("Be brief.");
  await page.getByLabel("Temperature").fill("0");
  await page.keyboard.press("Enter");
  await page.getByLabel("Thinking").selectOption("low");
  const wide = Buffer.from("\ufeffsilt é", "utf16le");
  const files = [file("a.bin", [0, 255]), file("a.png", "", "image/png"), file("notes.txt", wide)];
  await page.locator("#attach-file").setInputFiles(files);
  for (const words of ["neither an image nor text", "--vision", "notes.txt"]) await page.getByText(words).waitFor();
  await send(page, "First");

  const answer = await finished(page);
  assert.match(await answer.innerText(), /^Thoughts.*token limit.* tok\/s · 12 tokens · context \d+ of 4,096/s);
  assert.deepEqual([sent[0].temperature, sent[0].reasoning_effort], [0, "low"]);
  const contents = () => sent.at(-1).messages.map(({ content }) => content);
  assert.deepEqual(contents(), ["Be brief.", '<file name="notes.txt">\nsilt é\n</file>\n\nFirst']);

  await button(page, "Regenerate").click();
  await (await finished(page)).getByText("2 / 2").waitFor();
  await button(page, "Edit").click();
  await page.getByLabel("Edited message").fill("Second");
  await page.keyboard.press("Enter");
  await finished(page);
  assert.deepEqual(contents(), ["Be brief.", '<file name="notes.txt">\nsilt é\n</file>\n\nSecond']);
  await button(page, "Previous version").click();
  await page.locator(".user", { hasText: "First" }).waitFor();
  await answer.getByText("2 / 2").waitFor();

  await send(page, "silt ".repeat(5000));
  assert.match(await (await finished(page)).locator(".error").innerText(), /4,096/);
});

test("a pasted image is shrunk and sent as a data URL to a server with a vision encoder", async (t) => {
  const { page, sent } = await visit(t, browser, server, { key: "" });
  await page.route("**/props?*", async (route) => {
    const response = await route.fetch();
    await route.fulfill({ response, json: { ...(await response.json()), modalities: { vision: true } } });
  });
  await unlock(page, KEY);
  await page.locator(".dot.ready").waitFor();
  await page.evaluate(async () => {
    const canvas = new OffscreenCanvas(4096, 64);
    const clipboardData = new DataTransfer();
    canvas.getContext("2d");
    clipboardData.items.add(new File([await canvas.convertToBlob()], "wide.png", { type: "image/png" }));
    document.getElementById("draft").dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
  });
  await page.getByAltText("wide.png").waitFor();
  await send(page, "What is it?");
  await finished(page);
  const [{ image_url: image }, words] = sent[0].messages[0].content;
  const png = Buffer.from(image.url.replace("data:image/png;base64,", ""), "base64");
  assert.deepEqual([png.readUInt32BE(16), png.readUInt32BE(20), words.text], [2048, 32, "What is it?"]);
});

test("Markdown is rendered, and its scripts and images stay text", async (t) => {
  const tab = await visit(t, browser, server);
  const { page } = tab;
  const markup = "<script>window.ran=1</script><img src=x onerror=window.ran=1>";
  const image = "http://127.0.0.1:9/a.png";
  const line = `**bold** ${markup} [link](javascript:window.ran=1) ![far](${image})`;
  // A schema makes the model write it.
  tab.overrides = { json_schema: { const: line }, reasoning_effort: "none" };
  await send(page, markup);
  const answer = await finished(page);
  await answer.getByRole("link", { name: "Image: far" }).waitFor();
  assert((await answer.innerText()).includes(`bold ${markup} link`));

  const code = 'fn main() { print!("</pre>"); }\n';
  const blocks = `${markup}\n\n| a | b |\n|-|-:|\n| ${line} | 2 |\n\n\`\`\`rust\n${code}\`\`\``;
  const checkHarmless = async () => {
    assert.equal(await page.locator(`#messages :is(script, img, a:not([href="${image}"]))`).count(), 0);
    assert.equal(await page.evaluate(() => window.ran), undefined);
  };
  await checkHarmless();
  await importChats(page, chatOf("Imported", ["", blocks]));
  await button(page, "Imported").click();
  await page.locator("td strong", { hasText: "bold" }).waitFor();
  assert.deepEqual(await page.locator(".keyword:text-is('fn') ~ span").allInnerTexts(), ["main", "print", '"</pre>"']);
  assert.equal(await copied(page, button(page, "Copy rust")), code);
  await checkHarmless();
});

test("chats are searched, exported, deleted and imported, on a phone", async (t) => {
  const { page } = await visit(t, browser, server, { viewport: { width: 375, height: 700 } });
  const titles = page.locator("#chat-list .title");
  for (const text of ["Glaciers melt", "Clay settles"]) {
    await send(page, text);
    await finished(page);
    await button(page, "Chats").click();
    await button(page, "New chat").click();
  }
  await button(page, "Chats").click();
  const [download] = await Promise.all([page.waitForEvent("download"), button(page, "Export").click()]);
  const exported = readFileSync(await download.path(), "utf8");
  await page.getByLabel("Search chats").fill("MELT glac");
  assert.deepEqual(await titles.allInnerTexts(), ["Glaciers melt"]);
  await page.getByLabel("Search chats").fill("");
  await titles.last().focus();
  await button(page, "Delete Glaciers melt").click();

  const imports = [
    [exported.slice(0, 99), "cut short"],
    ["[]", "not an export"],
    [exportOf(chatOf("", [""], 2)), "has version 2"],
    [exportOf(chatOf("", [""])).replace('"parent":-1', '"parent":0'), "number 1 is damaged"],
    [`\ufeff${exported}`, "Imported 1 of 2 chats"],
  ];
  for (const [content, words] of imports) {
    await page.locator("#import-file").setInputFiles(file("chats.json", content));
    await page.getByText(words).waitFor();
  }
  assert.deepEqual(await titles.allInnerTexts(), ["Clay settles", "Glaciers melt"]);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 375);
});

test("the monitor shows a request without its text, and Connect shows what `varve connect` prints", async (t) => {
  const { page } = await visit(t, browser, server);
  await send(page, "A secret");
  await finished(page);
  await page.getByRole("link", { name: "Monitor" }).press("Enter");
  await page.getByText("The CPU does all the work, on 1 thread").waitFor();
  const text = await page.locator("#view-monitor").innerText();
  for (const pattern of [/Decode\s+[\d.,]+ tok\/s/, /CPU 100%/, /12 in RAM/, /completions\s+length/]) {
    assert.match(text, pattern);
  }
  assert.doesNotMatch(text, /secret/);

  await page.getByRole("link", { name: "Connect" }).press("Enter");
  await button(page, "Copy Codex").waitFor();
  const snippets = [];
  for (const copier of await page.locator("#snippets button").all()) snippets.push(await copied(page, copier));
  const printed = execFileSync(VARVE, ["connect", "--url", server.url.href, "--api-key", KEY], { encoding: "utf8" });
  assert.equal(snippets.join("\n"), printed);
});

test("when the server goes away the answer so far is kept, and the page goes on when it is back", async (t) => {
  const tab = await visit(t, browser, server);
  const { page, overrides: brief } = tab;
  tab.overrides = ENDLESS;
  await send(page, "Go on");
  await grown(page, 5);
  await server.kill();
  const answer = await finished(page);
  await answer.getByText("The connection to the server was lost.").waitFor();
  await page.getByText("The server cannot be reached.").waitFor();
  await grown(page, 5);
  await send(page, "Again");
  assert.equal(await page.locator("#draft").inputValue(), "Again");

  server = await startServer({ port: server.url.port });
  await page.locator("#banner").waitFor({ state: "hidden" });
  tab.overrides = brief;
  await page.keyboard.press("Enter");
  await (await finished(page)).getByText("12 tokens").waitFor();
  const roles = tab.sent.at(-1).messages.map(({ role }) => role);
  assert.deepEqual(roles, ["user", "assistant", "user"]);
});
