// The page follows the server: its models and their states, its key, and a proxy in front of it.

import assert from "node:assert/strict";
import { once } from "node:events";
import { copyFileSync, renameSync } from "node:fs";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { after, before, test } from "node:test";
import {
  button,
  finished,
  KEY,
  modelPath,
  send,
  serverFor,
  slowSystem,
  startBrowser,
  unlock,
  visit,
} from "./harness.js";

let browser;
before(async () => {
  browser = await startBrowser();
});
after(() => browser?.close());

test("each chat has its model, and each answer names the one that wrote it", async (t) => {
  const other = join(modelPath("i-quants"), "..");
  const server = await serverFor(t, { models: [modelPath("k-quants"), other] });
  const { page } = await visit(t, browser, server);
  const picker = page.getByLabel("Model", { exact: true });
  const writers = async () => (await page.locator(".figures").allInnerTexts()).map((text) => text.split(" · ")[0]);
  await send(page, "Of silt");
  await finished(page);
  await button(page, "New chat").click();
  await send(page, "Of both");
  await finished(page);
  await picker.selectOption("i-quants");
  await send(page, "Again");
  await finished(page);
  assert.deepEqual(await writers(), ["Silt", "i-quants"]);
  await server.awaitLog('model="i-quants"');

  await page.reload();
  await page.locator(".dot.ready").waitFor();
  await button(page, "Of silt").click();
  assert.equal(await picker.inputValue(), "Silt");
  await button(page, "Of both").click();
  assert.equal(await picker.inputValue(), "i-quants");
  await page.getByRole("link", { name: "Monitor" }).click();
  await page.getByText("The figures are those of i-quants.").waitFor();
  await picker.selectOption("Silt");
  await page.getByText("The figures are those of Silt.").waitFor();
});

test("requests that wait for a load are not hidden by another model that is idle", async (t) => {
  const system = slowSystem(t);
  const models = [modelPath("qwen35moe"), join(modelPath("i-quants"), "..")];
  const server = await serverFor(t, { models, gpu: 0, "max-context": 512, "expert-cache": 2, env: system.env });
  const { page } = await visit(t, browser, server, { view: "monitor" });
  system.hold("experts");
  for (const text of ["a", "b"]) server.complete(text, 1, { model: "i-quants" }).catch(() => {});
  await page.locator("#tiles").getByText("2 waiting").waitFor();
  assert.match(await server.frame(), /^varve i-quants: \w+ +Silt: loaded.* 2 waiting/s);
});

test("buttons unload a model and load it with progress, and the charts outlast that", async (t) => {
  const system = slowSystem(t);
  const models = [modelPath("qwen35moe")];
  const server = await serverFor(t, { models, gpu: 0, "max-context": 512, "expert-cache": 2, env: system.env });
  await server.complete("a", 4);
  const { page } = await visit(t, browser, server, { view: "monitor" });
  const chart = page.locator("#decode");
  await chart.locator("path[d^=M]").waitFor();
  const figure = await chart.locator(".figure").innerText();
  const checkChart = async () => {
    assert.equal(await chart.locator(".figure").innerText(), figure);
    assert.match(await chart.locator("path").getAttribute("d"), /^M/);
  };

  await button(page, "Load and unload models").click();
  await button(page, "Unload Silt").click();
  await page.locator("#phase.unloaded").waitFor();
  await page.getByText("The model is unloaded").waitFor();
  await checkChart();

  const release = system.hold("experts");
  await button(page, "Load Silt").click();
  await page.locator("#model-list").getByText("Loading the model").locator("..").locator("progress").waitFor();
  assert.match(await server.frame(), /Silt: loading.* 0 waiting/s);
  release();
  await button(page, "Unload Silt").waitFor();
  await page.getByText("Nothing has run since the model was loaded").waitFor();
  await checkChart();
});

test("a model that fails to load again is not shown as ready", async (t) => {
  const { folder } = slowSystem(t);
  const [path, away] = ["model.gguf", "away"].map((name) => join(folder, name));
  copyFileSync(modelPath("k-quants"), path);
  const server = await serverFor(t, { models: [path] });
  const { page } = await visit(t, browser, server);
  await server.post("models/unload", {});
  renameSync(path, away);
  await send(page, "Hello");
  await (await finished(page)).getByText("Cannot load Silt").waitFor();
  await page.locator("#phase.failed").waitFor();
  await page.locator("#model-banner").getByText("Silt could not be loaded").waitFor();
  assert.match(await server.frame(), /Silt: failed/);

  renameSync(away, path);
  await button(page, "Try again").click();
  await page.locator(".dot.ready").waitFor();
  assert(await page.locator("#model-banner").isHidden());
});

test("Connect drops the old key after a restart with another, or with none", async (t) => {
  let server = await serverFor(t);
  const { port } = server.url;
  const { page } = await visit(t, browser, server, { view: "connect" });
  const snippets = page.locator("#snippets");
  await snippets.getByText(KEY).first().waitFor();
  // The page sees no gap, as with a restart between two polls.
  const restart = async (key) => {
    const restarted = server.kill().then(() => serverFor(t, { port, key }));
    await page.route(/health|web\/models/, (route) => restarted.then(() => route.continue()));
    server = await restarted;
  };
  await restart("second-key");
  await page.getByText("does not know the saved key").waitFor();
  assert(!(await snippets.innerText()).includes(KEY));
  await unlock(page, "second-key");
  await snippets.getByText("second-key").first().waitFor();

  await restart("");
  await page.waitForFunction(() => /^(?!.*second-key).*Codex/s.test(document.getElementById("snippets").textContent));
});

/** Does what nginx does for a bare `proxy_pass`: it replaces the Host header with the server's address or name. */
async function proxyTo(test, target, name) {
  const proxy = createServer((incoming, outgoing) => {
    const headers = { ...incoming.headers, host: name ?? target().host };
    const upstream = request(new URL(incoming.url, target()), { method: incoming.method, headers }, (reply) =>
      reply.pipe(outgoing.writeHead(reply.statusCode, reply.headers)),
    );
    incoming.pipe(upstream.on("error", () => outgoing.destroy()));
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  test.after(() => proxy.close().closeAllConnections());
  return { url: new URL(`http://127.0.0.1:${proxy.address().port}`) };
}

test("behind a proxy that hides the host, the page loads and names the setting that helps", async (t) => {
  let server = await serverFor(t);
  const proxy = await proxyTo(t, () => server.url);
  const { page } = await visit(t, browser, proxy, { key: "" });
  await page.locator("#banner").getByText(`--allow-origin ${proxy.url.origin}`).waitFor();
  assert.match(await page.locator("#banner").innerText(), /proxy_set_header Host \$http_host/);
  assert(await page.locator("#send").isDisabled());

  server = await serverFor(t, { "allow-origin": proxy.url.origin });
  await unlock(page, KEY);
  await page.locator(".dot.ready").waitFor();
  await send(page, "Hello");
  await (await finished(page)).getByText("12 tokens").waitFor();
  await button(page, "Load and unload models").click();
  await button(page, "Unload Silt").click();
  await page.locator("#model-list").getByText("proxy_set_header Host $http_host").waitFor();
});

test("behind a proxy that knows the server by a name, the settings that the page names work", async (t) => {
  let server = await serverFor(t);
  const proxy = await proxyTo(t, () => server.url, "upstream:8080");
  const { page } = await visit(t, browser, proxy, { key: "" });
  const advice = await page.locator("#banner").getByText("--allow-host").innerText();
  const [, host, origin] = advice.match(/--allow-host (\S+) --allow-origin (\S+)\.$/);
  server = await serverFor(t, { "allow-host": host, "allow-origin": origin });
  await unlock(page, KEY);
  await page.locator(".dot.ready").waitFor();
});
