// A real `varve serve` on a small random model, and Chromium in front of it.

import assert from "node:assert/strict";
import { execFile, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { chromium } from "playwright-core";

export const KEY = "test-key";
export const VARVE = process.env.VARVE ?? assert.fail("run these tests with tools/check-web");
const ROOT = new URL("../../../../", import.meta.url);

/** Overrides for an answer that goes on until it is stopped. */
export const ENDLESS = { ignore_eos: true, reasoning_effort: "none" };

/** The file of one of the small models in the repository. */
export function modelPath(name) {
  return fileURLToPath(new URL(`tests/data/oracle/cases/${name}/model.gguf`, ROOT));
}

/**
 * Resolves once the first model is ready. `awaitLog` resolves with the next line that holds some words. `options` are by
 * flag, `true` stands for one without a value, and any `gpu` but "none" is the simulator's.
 */
export async function startServer({ models = [modelPath("k-quants")], key = KEY, env: more, ...options } = {}) {
  const home = mkdtempSync(join(tmpdir(), "varve-web-"));
  const all = { port: 0, gpu: "none", threads: 1, "max-context": 4096, "model-name": "Silt", ...options };
  const flags = Object.entries(all).flatMap(([name, value]) => (value === true ? `--${name}` : [`--${name}`, value]));
  const simulator = all.gpu === "none" ? [] : [fileURLToPath(new URL("tools/cuda-sim/run", ROOT)), "--gpus", 2];
  const [program, ...words] = [...simulator, VARVE, "serve", ...models, "--no-self-test", ...flags];
  const env = { ...process.env, VARVE_HOME: home, VARVE_API_KEY: key || undefined, ...more };
  const child = spawn(program, words, { env, stdio: ["ignore", "ignore", "pipe"] });
  const exit = once(child, "exit").then(() => rmSync(home, { recursive: true }));
  const lines = createInterface(child.stderr)[Symbol.asyncIterator]();
  const awaitLog = async (words) => {
    for (let log = ""; ; ) {
      const { value, done } = await lines.next();
      assert(!done, `the log ends without "${words}":\n${log}`);
      if (value.includes(words)) return value;
      log += `${value}\n`;
    }
  };
  const url = new URL((await awaitLog("listening on")).split(" ").pop());
  await awaitLog("ready");
  const kill = () => {
    child.kill("SIGKILL");
    return exit;
  };
  const post = (path, body, signal) =>
    fetch(new URL(path, url), { method: "POST", headers: { "x-api-key": key }, body: JSON.stringify(body), signal });
  /** Gives the reply to a plain completion. */
  const complete = async (prompt, tokens, { signal, ...fields } = {}) =>
    (await post("v1/completions", { prompt, max_tokens: tokens, ignore_eos: true, ...fields }, signal)).json();
  /** What `varve monitor` prints into a pipe. */
  const frame = async () => (await promisify(execFile)(VARVE, ["monitor", "--url", url.href], { env })).stdout;
  return { url, awaitLog, kill, post, complete, frame };
}

/** A server that ends with the test. */
export async function serverFor(test, options) {
  const server = await startServer(options);
  test.after(server.kill);
  return server;
}

/**
 * Builds `slow_system.c`, or with `isHot` also the stand-in for NVML, and gives the environment of a server that uses them.
 * `slow` and `hold` switch one of its delays on, and return what switches it off.
 */
export function slowSystem(test, { isHot = false } = {}) {
  const folder = mkdtempSync(join(tmpdir(), "varve-system-"));
  test.after(() => rmSync(folder, { recursive: true }));
  const build = (source, library) =>
    execFileSync("cc", [
      "-shared",
      "-fPIC",
      "-o",
      join(folder, library),
      fileURLToPath(new URL(source, import.meta.url)),
    ]);
  build("slow_system.c", "slow_system.so");
  if (isHot) build("hot_gpu.c", "libnvidia-ml.so.1");
  const switchOn = (name) => {
    writeFileSync(join(folder, name), "");
    return () => rmSync(join(folder, name));
  };
  const env = { LD_PRELOAD: join(folder, "slow_system.so"), LD_LIBRARY_PATH: folder, SLOW_SYSTEM: folder };
  return { folder, env, slow: (part) => switchOn(`slow-${part}`), hold: (part) => switchOn(`hold-${part}`) };
}

export function startBrowser() {
  return chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu", "--disable-quic"] });
}

/**
 * Opens the page in a fresh profile. The test fails if the page throws, breaks its policy or asks another host.
 * Random weights stop at random, so `overrides` goes into each request for an answer; `sent` lists those requests.
 */
export async function visit(test, browser, server, { key = KEY, view = "", isReady = true, ...options } = {}) {
  const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"], ...options });
  const tab = { page: await context.newPage(), overrides: { max_tokens: 12, ignore_eos: true }, sent: [] };
  const faults = [];
  test.after(async () => {
    await context.close();
    assert.deepEqual(faults, []);
  });
  context.on("weberror", (fault) => faults.push(fault.error().stack));
  context.on("console", (line) => /Content.Security.Policy|Trusted/.test(line.text()) && faults.push(line.text()));
  await context.route(
    (url) => url.origin !== server.url.origin,
    (route) => {
      faults.push(route.request().url());
      return route.abort();
    },
  );
  await context.route("**/v1/chat/completions", (route) => {
    tab.sent.push(route.request().postDataJSON());
    return route.continue({ postData: { ...tab.sent.at(-1), ...tab.overrides } });
  });
  await tab.page.goto(`${server.url}#${view}`);
  if (key) await unlock(tab.page, key);
  if (key === KEY && isReady) await tab.page.locator(".dot.ready").waitFor();
  return tab;
}

export async function unlock(page, key) {
  await page.getByLabel("Key", { exact: true }).fill(key);
  await page.keyboard.press("Enter");
}

export function button(page, name) {
  return page.getByRole("button", { name, exact: true });
}

export async function send(page, text) {
  await page.getByLabel("Message", { exact: true }).fill(text);
  await page.keyboard.press("Enter");
}

/** Waits until no answer runs, and gives the last one. */
export async function finished(page) {
  await button(page, "Send").waitFor();
  return page.locator(".assistant").last();
}

/** Waits until the answer's text is longer than `length`, and gives its length. */
export async function grown(page, length) {
  const measure = (least) => {
    const now = document.querySelector(".assistant .body > .markdown")?.textContent.length;
    return now > least && now;
  };
  return (await page.waitForFunction(measure, length)).jsonValue();
}

export function file(name, content, mimeType = "text/plain") {
  return { name, mimeType, buffer: Buffer.from(content) };
}

/** A chat in which the user and the model take turns. Each of `texts` may also be an object with a message's fields. */
export function chatOf(title, texts, version = 1) {
  const blank = { text: "", reasoning: "", attachments: [], note: "", hasFailed: false, figures: null };
  const messages = texts.map((text, index) => ({
    ...blank,
    parent: index - 1,
    role: index % 2 ? "assistant" : "user",
    ...(typeof text === "string" ? { text } : text),
  }));
  return { version, id: title, title, updated: 1, leaf: messages.length - 1, messages };
}

export function exportOf(...chats) {
  return JSON.stringify({ format: "varve-chats", version: chats[0].version, chats });
}

export async function importChats(page, ...chats) {
  await page.locator("#import-file").setInputFiles(file("chats.json", exportOf(...chats)));
  await page.getByText(`Imported ${chats.length} of`).waitFor();
}

/**
 * Makes the tab's next answer a stream that never ends, so a test does not race the model. Its words are `text`,
 * and what the page's `say` is given later.
 * @param {import("playwright-core").Page} page
 * @param {string} text
 */
export function holdNextAnswer(page, text) {
  return page.evaluate((first) => {
    const realFetch = window.fetch;
    window.fetch = async (url, options) => {
      if (!String(url).endsWith("chat/completions")) return realFetch(url, options);
      window.fetch = realFetch;
      const start = (controller) => {
        window.say = (content) => {
          const chunk = JSON.stringify({ choices: [{ delta: { content } }] });
          controller.enqueue(new TextEncoder().encode(`data: ${chunk}\n\n`));
        };
        window.say(first);
        options.signal.addEventListener("abort", () => controller.error(options.signal.reason));
      };
      return new Response(new ReadableStream({ start }));
    };
  }, text);
}
