// What the chat shows and offers: maths, a full context, search, drafts, files, and its buttons and keys.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import {
  button,
  chatOf,
  ENDLESS,
  file,
  finished,
  holdNextAnswer,
  importChats,
  modelPath,
  send,
  serverFor,
  slowSystem,
  startBrowser,
  startServer,
  visit,
} from "./harness.js";

let browser;
let server;
before(async () => {
  browser = await startBrowser();
  server = await startServer();
});
after(() => Promise.all([browser?.close(), server?.kill()]));

/** Shows `text` as an answer, and gives that once it has been parsed. */
async function rendered(page, text) {
  await importChats(page, chatOf("Imported", ["Question", text]));
  await button(page, "Imported").click();
  const answer = page.locator(".assistant .body > .markdown");
  await answer.locator("> :not(.plain)").first().waitFor();
  return answer;
}

test("each kind of formula becomes MathML and keeps its signs, and prices stay text", async (t) => {
  const { page } = await visit(t, browser, server);
  const lines = [
    String.raw`$a*b*c$ and \(\mathbb{R}_1\) cost $5 and $10.`,
    String.raw`A 3$\times$3 kernel`,
    "$$\ny =\n- 2x\n$$",
    String.raw`\[\begin{aligned} a &= 1 \\ bb &= \boxed{2} \end{aligned}\]`,
    String.raw`$$c \\ d$$`,
    "| Event | Chance |\n|-|-|\n| $P(A|B)$ | half |",
    String.raw`Not known: $\nope{*a*} \\ b$`,
  ];
  const answer = await rendered(page, lines.join("\n\n"));
  const formulas = await answer.locator("math").allTextContents();
  assert.deepEqual(formulas, ["a∗b∗c", "ℝ1", "×", "y=−2x", "a=1bb=2", "c", "d", "P(A∣B)"]);
  assert.equal(await answer.locator("math[display=block]").count(), 4);
  assert.equal(await answer.locator("li, em").count(), 0);
  assert.match(await answer.innerText(), /cost \$5 and \$10\./);
  assert.equal(await answer.locator("td").last().innerText(), "half");
  assert.equal(await answer.locator(".tex").innerText(), String.raw`$\nope{*a*} \\ b$`);
  // The browser lays it out: the rows are stacked, with their signs of equality in line.
  const [first, second] = await Promise.all((await answer.locator("mtd mo").all()).map((sign) => sign.boundingBox()));
  assert(Math.abs(first.x - second.x) < 1 && second.y > first.y, JSON.stringify([first, second]));
});

test("an arrow keeps its whole label, and the sides of numbered equations meet", async (t) => {
  const { page } = await visit(t, browser, server);
  const tex = String.raw`$A \xrightarrow{\text{much heat}} B$ $$\begin{align} x &= 1 \\ yyyyy &= 2 \end{align}$$`;
  const answer = await rendered(page, tex);
  const box = (selector) => answer.locator(selector).first().boundingBox();
  const [label, arrow, x, equals] = await Promise.all(["mtext", "mover", "mtd mi", "mtd mo"].map(box));
  assert(label.x + label.width <= arrow.x + arrow.width + 1, JSON.stringify([label, arrow]));
  assert(equals.x - x.x < 2 * x.width, JSON.stringify([x, equals]));
});

test("a formula that the model writes is rendered", async (t) => {
  const tab = await visit(t, browser, server);
  tab.overrides = { json_schema: { const: "So $x^2$." }, reasoning_effort: "none" };
  await send(tab.page, "Square it");
  await (await finished(tab.page)).locator("math msup").waitFor();
});

test("a cell may break its line, and bare addresses are links", async (t) => {
  const { page } = await visit(t, browser, server);
  const answer = await rendered(page, "| a |\n|-|\n| one<br>two |\n\nSee https://example.org/a_b_c, not main.rs.");
  assert.equal(await answer.locator("td").innerText(), "one\ntwo");
  assert.equal(await answer.getByRole("link").getAttribute("href"), "https://example.org/a_b_c");
});

test("a file that overfills the context stops no later turn, and Edit can take it away", async (t) => {
  const { page, sent } = await visit(t, browser, server);
  const contents = () => sent.at(-1).messages.map(({ content }) => content);
  await page.locator("#attach-file").setInputFiles(file("long.txt", "silt ".repeat(19_866)));
  await page.getByText("97 KiB").waitFor();
  await send(page, "Sum it up");
  const refusal = await (await finished(page)).locator(".error").innerText();
  assert.match(refusal, /about [\d,]+ tokens, and the model's context holds 4,096 .* Shorten it/);

  await button(page, "Edit the message or its files").click();
  await button(page, "Remove long.txt").click();
  await page.locator(".user input[type=file]").setInputFiles(file("short.txt", "clay"));
  await page.getByText("short.txt").waitFor();
  await button(page, "Send again").click();
  await (await finished(page)).getByText("12 tokens").waitFor();
  assert.deepEqual(contents(), ['<file name="short.txt">\nclay\n</file>\n\nSum it up']);

  await button(page, "Previous version").click();
  await send(page, "Never mind");
  await (await finished(page)).getByText("12 tokens").waitFor();
  assert.deepEqual(contents(), ["Never mind"]);
});

test("the answer to a long first message is in sight", async (t) => {
  const { page } = await visit(t, browser, server, { viewport: { width: 1100, height: 620 } });
  await button(page, "New chat").click();
  await page.locator("#draft").fill("line\n".repeat(60));
  // The field has grown, and has pushed the greeting up.
  await page.waitForFunction(() => document.getElementById("scroller").scrollTop > 0);
  // The page hears of that with the next frame.
  await page.evaluate(() => new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve))));
  await page.keyboard.press("Enter");
  const figures = await (await finished(page)).getByText("12 tokens").elementHandle();
  await page.waitForFunction((node) => node.getBoundingClientRect().bottom < innerHeight, figures);
});

test("a chat that has outgrown the context goes on without its oldest messages, until there is room", async (t) => {
  const small = await serverFor(t, { "max-context": 256 });
  const tab = await visit(t, browser, small);
  const { page, sent, overrides: brief } = tab;
  const turns = Array.from({ length: 16 }, (_, index) => `Turn ${index} ${"#".repeat(40)}`);
  await importChats(page, chatOf("Long", turns));
  await button(page, "Long").click();
  await send(page, "And now?");
  await button(page, "Leave out older messages").click();
  await (await finished(page)).getByText("14 older messages left out").waitFor();
  const kept = sent.at(-1).messages.map(({ content }) => content);
  assert.deepEqual(kept, [...turns.slice(14), "And now?"]);

  tab.overrides = ENDLESS;
  await send(page, "Go on");
  await (await finished(page)).getByText("Cut off, as the context is full").waitFor();
  assert.equal(sent.at(-1).messages[0].content, kept[0]);
  await button(page, "Leave out older messages").click();
  await (await finished(page)).getByText("16 older messages left out").waitFor();

  await small.kill();
  await serverFor(t, { port: small.url.port, "max-context": 8192 });
  await button(page, "Load and unload models").click();
  await page.getByText("context 8,192").waitFor();
  await button(page, "Close").click();
  tab.overrides = brief;
  await send(page, "Once more");
  await (await finished(page)).getByText("of 8,192").waitFor();
  assert.equal(sent.at(-1).messages[0].content, turns[0]);
});

test("a chat is renamed, and search looks into files and reasoning and opens the version that matched", async (t) => {
  const { page } = await visit(t, browser, server);
  const attachments = [{ kind: "text", name: "cores.csv", data: "depth,Moraine (old)" }];
  const versions = [
    "Ask",
    { text: "First", reasoning: "Think of DIATOMS" },
    { parent: 0, role: "assistant", text: "Second" },
  ];
  await importChats(page, chatOf("Versions", versions), chatOf("Files", [{ text: "Read", attachments }]));
  const found = async (words) => {
    await page.getByLabel("Search chats").fill(words);
    return page.locator("#chat-list .title").allInnerTexts();
  };
  assert.deepEqual([await found("moraine (old"), await found("cores.csv")], [["Files"], ["Files"]]);
  assert.deepEqual(await found("diatoms"), ["Versions"]);
  await button(page, "Versions").click();
  await page.locator(".assistant", { hasText: "1 / 2" }).getByText("Think of DIATOMS").waitFor();

  await found("");
  for (const [title, key] of [
    ["Dropped", "Escape"],
    ["Lakes", "Enter"],
  ]) {
    await button(page, "Versions").hover();
    await button(page, "Rename Versions").click();
    await page.getByLabel("Title").fill(title);
    await page.keyboard.press(key);
  }
  await send(page, "More");
  await finished(page);
  await page.reload();
  await button(page, "Lakes").waitFor();
});

test("each chat has its own draft, and Undo names its chat and outlasts a message", async (t) => {
  const { page } = await visit(t, browser, server);
  const draft = async () => [await page.locator("#draft").inputValue(), await page.locator("#attachments li").count()];
  await importChats(page, chatOf("Clay", ["Clay?"]), chatOf("Sand", ["Sand?"]));
  await page.locator("#draft").fill("For a new chat");
  await button(page, "Clay").click();
  assert.deepEqual(await draft(), ["", 0]);
  await page.locator("#draft").fill("For clay");
  await page.locator("#attach-file").setInputFiles(file("notes.txt", "silt"));
  await page.getByText("notes.txt").waitFor();
  await button(page, "Sand").click();
  assert.deepEqual(await draft(), ["", 0]);
  await page.reload();
  await page.locator(".dot.ready").waitFor();

  await button(page, "Clay").hover();
  await button(page, "Delete Clay").click();
  await page.getByText("Deleted “Clay”.").waitFor();
  await send(page, "More sand");
  await finished(page);
  await button(page, "Undo").click();
  await button(page, "Clay").click();
  assert.deepEqual(await draft(), ["For clay", 1]);
  await button(page, "New chat").click();
  assert.deepEqual(await draft(), ["For a new chat", 0]);
});

test("Excel's files get advice, sizes count bytes, and errors show no path of the API", async (t) => {
  const { page } = await visit(t, browser, server);
  const files = [
    file("a.csv", Buffer.from("Größe;1", "latin1")),
    file("b.xlsx", "PK\x03\x04\0"),
    file("c.txt", "語".repeat(1024)),
  ];
  await page.locator("#attach-file").setInputFiles(files);
  await page.locator("#attachments li", { hasText: "c.txt" }).getByText("3 KiB").waitFor();
  assert.deepEqual(await page.locator(".notice").allInnerTexts(), [
    'a.csv cannot be attached: its encoding is not UTF-8; save it as "CSV UTF-8".',
    'b.xlsx cannot be attached: it is a spreadsheet, and not text; save it as "CSV UTF-8".',
  ]);

  const attachments = [{ kind: "picture", name: "a.png", data: "data:image/png;base64,AAAA" }];
  await importChats(page, chatOf("Image", [{ text: "What is it?", attachments }, "A lake"]));
  await button(page, "Image").click();
  await button(page, "Regenerate").click();
  const error = await (await finished(page)).locator(".error").innerText();
  assert(error.includes("--vision") && !/messages|content|\[/.test(error), error);
});

test("a double click on Send stops nothing, and Esc stops wherever the focus is", async (t) => {
  const { page } = await visit(t, browser, server);
  await holdNextAnswer(page, "Slow words");
  await page.locator("#draft").fill("Go on");
  await button(page, "Send").dblclick({ delay: 50 });
  await page.getByText("Slow words").click();
  await button(page, "Settings").click();
  await page.keyboard.press("Escape");
  await page.getByText("Slow words").click();
  assert(await button(page, "Stop").isVisible());
  await page.keyboard.press("Escape");
  await page.locator(".assistant").getByText("Stopped.").waitFor();
});

test("a double click on Stop sends nothing", async (t) => {
  const { page } = await visit(t, browser, server);
  await holdNextAnswer(page, "Slow words");
  await send(page, "Go on");
  await page.locator("#draft").fill("Half a thought");
  await button(page, "Stop").hover();
  await page.mouse.down();
  await page.mouse.up();
  await finished(page);
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
  assert.equal(await page.locator("#draft").inputValue(), "Half a thought");
});

test("on a small phone nothing sticks out, and every button fits a finger", async (t) => {
  const several = await serverFor(t, { models: ["k-quants", "i-quants"].map(modelPath) });
  const phone = { viewport: { width: 320, height: 568 }, hasTouch: true, isMobile: true };
  const { page } = await visit(t, browser, several, phone);
  await page.getByLabel("Thinking").selectOption("medium");
  await page.locator("#draft").fill("Hello");
  await button(page, "Send").tap();
  await (await finished(page)).getByText("12 tokens").waitFor();
  const composer = await page.locator("#composer").boundingBox();
  const sender = await button(page, "Send").boundingBox();
  assert(sender.x + sender.width < composer.x + composer.width);
  for (const control of await page.locator("button:visible, nav a").all()) {
    const { x, width, height } = await control.boundingBox();
    assert(width >= 44 && height >= 43 && x + width <= 320, await control.ariaSnapshot());
  }
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 320);
});

test("a long prompt shows the progress of its prefill", async (t) => {
  const system = slowSystem(t);
  const { page } = await visit(t, browser, await serverFor(t, { prefill: 2, env: system.env }));
  system.slow("embeddings");
  await send(page, "silt ".repeat(100));
  await page.getByText(/^Prefill: [1-9]\d* of \d+ tokens, about \d+ (s|min) left$/).waitFor();
  assert(await page.locator(".assistant progress").evaluate(({ position }) => position > 0 && position < 1));
});
