// Measures how long a chat of 200 messages takes to open, and whether the page then keeps up with a quick answer.
// docs/web.md has the command and the figures.

import { button, chatOf, holdNextAnswer, importChats, send, startBrowser, startServer, visit } from "./harness.js";

const RUNS = 5;
const TOKENS_A_SECOND = 500;
const ANSWER_TOKENS = 5000;
const CHARACTERS_A_TOKEN = 4;

/** About 700 characters, with four formulas, code and a table. */
function answer(number) {
  return String.raw`## Step ${number}

With $a_{${number}} = \frac{1}{2}$ and \(x \in \mathbb{R}\), the **roots** follow from completing the square:

$$
x_{1,2} = \frac{-b \pm \sqrt{b^2 - ${number}ac}}{2a} + \sum_{k=0}^{n} \binom{n}{k} x^k
$$

${"```"}python
def roots(a: float, b: float, c: float) -> tuple[float, float]:
    """Both roots of case ${number}."""
    root = math.sqrt(b * b - 4 * a * c)  # fails if they are complex
    return (-b + root) / (2 * a), (-b - root) / (2 * a)
${"```"}

| Case | Roots |
|-|-|
| $\Delta > 0$ | two real ones |
| otherwise | see https://example.org/${number} |

- The first step divides by the leading coefficient.
- The second adds the square of half of the next one.

`;
}

/** From the click until every message is parsed and a frame with them has been drawn, in milliseconds. */
function timeOpening(page) {
  return page.evaluate(async () => {
    const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const start = performance.now();
    document.querySelector("#chat-list .title").click();
    while (document.querySelectorAll("#messages h2").length < 100) await frame();
    await frame();
    return performance.now() - start;
  });
}

/** Feeds an answer to the page at a steady rate. Gives how long after it was due the end was on the screen, and the frames. */
function timeStreaming(page, text) {
  const feed = async ({ text, rate, size }) => {
    const start = performance.now();
    const frames = [start];
    const shown = document.querySelector(".assistant:last-child .body > .markdown");
    for (let sent = 0; !shown.lastChild?.textContent.endsWith("The end."); ) {
      await new Promise(requestAnimationFrame);
      frames.push(performance.now());
      const due = Math.min(text.length, ((performance.now() - start) / 1000) * rate * size);
      for (; sent < due; sent += size) window.say(text.slice(sent, sent + size));
    }
    const elapsed = performance.now() - start;
    const longestFrame = Math.max(...frames.slice(1).map((time, index) => time - frames[index]));
    return { lag: elapsed - (1000 * text.length) / size / rate, fps: (1000 * frames.length) / elapsed, longestFrame };
  };
  return page.evaluate(feed, { text, rate: TOKENS_A_SECOND, size: CHARACTERS_A_TOKEN });
}

const [browser, server] = [await startBrowser(), await startServer()];
const { page } = await visit({ after() {} }, browser, server);
const texts = Array.from({ length: 200 }, (_, index) => (index % 2 ? answer(index) : `What about case ${index}?`));
await importChats(page, chatOf("Long", texts));
const openings = [];
for (let run = 0; run < RUNS; run++) {
  await button(page, "New chat").click();
  await page.reload();
  await page.locator(".dot.ready").waitFor();
  openings.push(Math.round(await timeOpening(page)));
}
console.log(`opening 200 messages: ${openings.join(", ")} ms`);

let long = "";
while (long.length < ANSWER_TOKENS * CHARACTERS_A_TOKEN) long += answer(long.length);
await holdNextAnswer(page, "Well.\n\n");
await send(page, "Once more");
await page.getByText("Well.").waitFor();
const { lag, fps, longestFrame } = await timeStreaming(page, `${long}The end.`);
console.log(`${ANSWER_TOKENS} tokens at ${TOKENS_A_SECOND} tok/s: the end shows ${Math.round(lag)} ms late`);
console.log(`${Math.round(fps)} frames a second, the longest ${Math.round(longestFrame)} ms`);
await Promise.all([browser.close(), server.kill()]);
