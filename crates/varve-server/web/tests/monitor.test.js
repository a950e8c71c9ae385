// The monitor tells the truth, on the page and in the terminal. Each finding is caused by a setup that has that cause.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import { button, modelPath, serverFor, slowSystem, startBrowser, visit } from "./harness.js";

let browser;
before(async () => {
  browser = await startBrowser();
});
after(() => browser?.close());

const ON_GPU = { gpu: 0, "max-context": 512, batch: 1, spec: 0 };
/** A GPU that holds next to no expert. */
const MISSING = { ...ON_GPU, "expert-cache": 0, prefetch: 0 };

/** A prompt of so many tokens, which shares no prefix with one of another `seed`. */
function prompt(tokens, seed = 0) {
  return Array.from({ length: tokens }, (_, index) => (seed + 7 * index) % 256);
}

/** A server on a system that can be made slow, with the monitor open. */
async function watch(t, options, { isHot, env, ...view } = {}) {
  const system = slowSystem(t, { isHot });
  const server = await serverFor(t, { ...options, env: { ...system.env, ...env?.(system.folder) } });
  const { page } = await visit(t, browser, server, { view: "monitor", ...view });
  return { system, server, page };
}

/** Gives the environment of a server that has measured its link as very slow, and keeps that in `folder`. */
function withSlowLink(folder) {
  const rates = { vram_bytes_per_s: 5e11, link_bytes_per_s: 1e4, sm_count: 2, clock_hz: 1e9, capability: 86 };
  const last = { rates, unix_seconds: Math.floor(Date.now() / 1000), cpu_was_busy: false, free_vram_bytes: 2 ** 31 };
  const cards = { "Simulated GPU at 0000:01:00": { ...rates, last, is_confirmed: true } };
  writeFileSync(join(folder, "rates.json"), JSON.stringify({ version: 1, cpus: {}, cards }));
  return { VARVE_HOME: folder };
}

/** Waits for a kind of finding whose sentence fits `pattern`. The terminal must have the same. */
async function finding({ page, server }, kind, pattern) {
  const sentence = page.locator(`#bottleneck[data-kind=${kind}] #sentence`, { hasText: pattern });
  await sentence.waitFor().catch(async () => assert.fail(await page.locator("#bottleneck").innerText()));
  const lines = (await server.frame()).split("\n").slice(1, 3);
  assert.match(lines.join(" ").trim(), pattern);
  return sentence.innerText();
}

/** Starts requests that never end. */
function flood(t, server, count, tokens = 4) {
  const stopper = new AbortController();
  t.after(() => stopper.abort());
  for (let seed = 0; seed < count; seed++)
    server.complete(prompt(tokens, seed), 10_000, { signal: stopper.signal }).catch(() => {});
}

test("requests that come during a step wait at once, and more slots are advised", async (t) => {
  const scene = await watch(t, ON_GPU);
  const { system, server, page } = scene;
  await finding(scene, "idle", /^Nothing has run/);
  system.hold("embeddings");
  flood(t, server, 1);
  await page.getByText("Prefill: 0 of 4 tokens").waitFor();
  flood(t, server, 3);
  await page.locator("#tiles article", { hasText: "1 of 1 running" }).getByText("3 waiting").waitFor();
  await finding(scene, "queue", /^3 requests wait for a free slot; --batch 4 is estimated to make .* faster\.$/);
  assert.match(await server.frame(), /1 of 1 running, 3 waiting.*now +prefill, 0%/s);
});

test("no more slots are advised at the maximum, and a lack of KV pages is told from one of slots", async (t) => {
  const full = await watch(t, { batch: 32, queue: 64 });
  full.system.hold("embeddings");
  flood(t, full.server, 34);
  await finding(full, "queue", /^2 requests wait for a free slot; the planner finds no option that would help\.$/);

  const short = await watch(t, { batch: 4, "max-context": 512, "kv-tokens": 512 });
  short.system.slow("embeddings");
  flood(t, short.server, 2, 400);
  await finding(short, "queue", /^1 request waits for KV pages; --kv-tokens 1024 would have room/);
});

test("requests wait during a reload, and that counts as their time in the queue", async (t) => {
  const { system, server, page } = await watch(t, MISSING);
  await server.post("models/unload", {});
  const release = system.hold("experts");
  const replies = Promise.all([1, 2, 3].map((seed) => server.complete(prompt(2, seed), 1)));
  await page.locator("#tiles article", { hasText: "0 of 1 running" }).getByText("3 waiting").waitFor();
  await pause(1000);
  release();
  await replies;
  const queued = page.locator("#recent td[data-heading=Queued]");
  await queued.nth(2).waitFor();
  for (const text of await queued.allInnerTexts()) assert.match(text, /^\d+\.\d s$/);
});

/** The page's figure for a phase must be that of all `replies` together. */
async function checkRate(page, phase, replies) {
  await page.locator("#recent tr").nth(replies.length).waitFor();
  const [tokensOf, millisecondsOf] = {
    prompt: [(timings) => timings.prompt_n, (timings) => timings.prompt_ms],
    decode: [(timings) => timings.predicted_n - 1, (timings) => timings.predicted_ms],
  }[phase];
  const sum = (part) => replies.reduce((sum, { timings }) => sum + part(timings), 0);
  const wanted = (1000 * sum(tokensOf)) / sum(millisecondsOf);
  const shown = Number.parseFloat((await page.locator(`#${phase} .figure`).innerText()).replace(",", ""));
  assert(Math.abs(shown / wanted - 1) < 0.1, `${phase}: ${shown} against ${wanted}`);
}

test("the rates are the replies', also with short pauses between requests", async (t) => {
  const { system, server, page } = await watch(t, { models: [modelPath("qwen35moe")], "max-context": 512 });
  // This model reads one row for a step, which then takes 200 ms. Beside that, it matters little when a thread
  // gets to read the clock.
  system.slow("embeddings");
  const replies = [];
  for (let seed = 0; seed < 4; seed++) {
    replies.push(await server.complete(prompt(1, seed), 2));
    await pause(70);
  }
  await checkRate(page, "prompt", replies);
  await checkRate(page, "decode", replies);
});

test("on two GPUs a long prompt has its reply's rate, and the GPU with more layers is named", async (t) => {
  const scene = await watch(t, { ...ON_GPU, gpu: "1,0", "layer-split": 2, prefill: 16 });
  await checkRate(scene.page, "prompt", [await scene.server.complete(prompt(64), 1)]);
  await finding(scene, "prompt", /^Prefill takes 100% of the time, and GPU 1 is busy .*; --prefill auto is estimated/);
  assert.deepEqual(await scene.page.locator("#heat-map figcaption").allInnerTexts(), [
    "GPU 1, layers 0 to 1",
    "GPU 0, layer 2",
  ]);
});

test("no larger steps are advised for prompts that fit one", async (t) => {
  const scene = await watch(t, { ...ON_GPU, prefill: 16 });
  await scene.server.complete(prompt(16), 1);
  assert.doesNotMatch(await finding(scene, "prompt", /^Prefill takes 100% of the time;/), /--prefill/);
});

test("the SSD is not blamed for what the page cache serves", async (t) => {
  const scene = await watch(t, { ...MISSING, "mmap-experts": true });
  readFileSync(modelPath("k-quants"));
  await scene.server.complete(prompt(1), 8);
  await finding(scene, "card", /^GPU 0's own work takes the most time/);
  await scene.page.getByText("Cached file → RAM").waitFor();
  scene.system.slow("experts");
  await scene.server.complete(prompt(1, 1), 4);
  await finding(scene, "file", /^Waiting for experts from the model's file takes \d+% of decode's time; --/);
});

test("a slow SSD is named, and the traffic from it is shown", async (t) => {
  const scene = await watch(t, { ...MISSING, "resident-budget-gib": 0.0005 });
  scene.system.slow("experts");
  await scene.server.complete(prompt(1), 6);
  await finding(scene, "file", /^Waiting for experts from the SSD takes \d+% of decode's time; --/);
  assert.match(await scene.page.locator("#traffic").innerText(), /SSD → RAM\s+[1-9]\d* [KM]iB\/s/);
  assert.match(await scene.server.frame(), /Traffic a second +SSD→RAM [1-9]/);
});

for (const [part, kind, share, route] of [
  ["pcie", "link", 1, "PCIe"],
  ["cpu", "cpu", 0, "the CPU"],
]) {
  test(`misses that wait for ${route} are named, with an option that the planner expects to help`, async (t) => {
    const scene = await watch(t, { ...MISSING, "pcie-frac": share }, { env: withSlowLink });
    scene.system.slow(part);
    await scene.server.complete(prompt(1), 4);
    await finding(scene, kind, new RegExp(`miss VRAM, .* mostly for ${route}, .*; --expert-cache auto is estimated`));
    if (share) assert.match(await scene.page.locator("#traffic").innerText(), /RAM → VRAM\s+[1-9]\d* [KM]iB\/s/);
  });
}

test("a layer that the CPU runs beside the GPU is named", async (t) => {
  const scene = await watch(t, { ...ON_GPU, "cpu-layers": 1 });
  scene.system.slow("stage");
  await scene.server.complete(prompt(1), 3);
  await finding(scene, "cpu", /^1 layer on the CPU takes \d+% of decode's time;/);
});

test("streamed KV on a slow link is named", async (t) => {
  const scene = await watch(t, { ...ON_GPU, "kv-resident": 32 }, { env: withSlowLink });
  await scene.server.complete(prompt(40), 40);
  await finding(scene, "kv", /^Fetching KV blocks from RAM takes an estimated \d+% of decode's time; --kv-resident/);
  await scene.page.locator("#tiles").getByText("Streamed KV").waitFor();
});

test("a slow host is named, and so are a hot GPU, a spill and a PC with no GPU", async (t) => {
  const slow = await watch(t, ON_GPU);
  slow.system.slow("embeddings");
  await slow.server.complete(prompt(1), 3);
  await finding(slow, "host", /^The host's work between steps takes \d+% of decode's time/);

  const env = (folder) => ({ CUDA_SIM_WINDOWS: "1", CUDA_SIM_GAME_FILE: join(folder, "game") });
  const hot = await watch(t, ON_GPU, { isHot: true, env });
  await hot.server.complete(prompt(1), 2);
  await finding(hot, "heat", /^GPU 0 is so hot/);
  writeFileSync(join(hot.system.folder, "game"), "");
  await finding(hot, "spill", /have spilled to shared memory; close other programs/);

  const plain = await watch(t, {});
  await plain.server.complete(prompt(1), 200);
  await finding(plain, "cpu", /^The CPU does all the work, on 1 thread;/);
});

test("drafts and the reuse of prefixes are shown as the replies count them", async (t) => {
  const { server, page } = await watch(t, { models: [modelPath("qwen35moe")], "max-context": 512 });
  // An answer that repeats one token is drafted from its own past.
  const repeating = { logit_bias: { 65: 100 } };
  const replies = [await server.complete(prompt(64), 1), await server.complete(prompt(128), 100, repeating)];
  const { accepted, proposed } = replies[1].stats.drafts;
  assert(accepted > 0);
  await page.locator("#tiles article", { hasText: "Drafts" }).getByText(`${accepted} of ${proposed} in`).waitFor();
  assert.equal(replies[1].usage.prompt_tokens_details.cached_tokens, 64);
  assert.match(await page.locator("#tiles").innerText(), /Prefix reuse\s+33% of prompts\s+64 tokens/);
  assert.match(await server.frame(), /Prefix reuse +33% of prompt tokens/);
});

test("PageDown scrolls, and a selection outlasts new reports and new rows", async (t) => {
  const { server, page } = await watch(t, {}, { viewport: { width: 1000, height: 400 } });
  await server.complete(prompt(123), 1);
  const cell = page.locator("#recent").getByText("123", { exact: true });
  await cell.waitFor();
  await button(page, "Switch between light and dark").focus();
  await page.keyboard.press("PageDown");
  await page.waitForFunction(() => document.getElementById("view-monitor").scrollTop > 200);

  await cell.selectText();
  await server.complete(prompt(45, 1), 1);
  await page.locator("#recent").getByText("45", { exact: true }).waitFor();
  assert.equal(await page.evaluate(() => getSelection().toString()), "123");
});

test("a phone shows a request's figures, and one token is no plural", async (t) => {
  const { system, server, page } = await watch(t, {}, { viewport: { width: 320, height: 568 } });
  await server.complete(prompt(5), 3);
  system.hold("embeddings");
  flood(t, server, 1, 1);
  await page.getByText("Prefill: 0 of 1 token", { exact: true }).waitFor();
  const cells = await page.locator("#recent td").all();
  assert.equal(cells.length, 9);
  for (const cell of cells) {
    const { x, width } = await cell.boundingBox();
    assert(x >= 0 && x + width <= 320, await cell.innerText());
  }
  assert.equal(await page.locator("#view-monitor").evaluate((view) => view.scrollWidth - view.clientWidth), 0);
});
