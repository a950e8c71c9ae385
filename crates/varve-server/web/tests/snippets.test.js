// Pastes the snippets of `varve connect` into interactive shells on a pseudo-terminal.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { KEY, startServer, VARVE } from "./harness.js";

const SHELLS = [
  ["bash", "--norc", "--noprofile", "-i"],
  ["zsh", "-f", "-i"],
];
const NAME = `Tiny $(touch a) \`touch b\` '; touch c; ' "; touch d; " \\'!! * é`;
/** Line breaks, and the keys that clear the line, interrupt, complete and end a bracketed paste. */
const CONTROLS = "\ntouch e\r\x15touch f\n\x03\t\x1b[201~\x85";
/** Both shells turn on bracketed paste when they start to read a line. */
const LINE_EDITOR_READY = "\x1b[?2004h";

let server;
before(async () => {
  server = await startServer({ "model-name": NAME });
});
after(() => server?.kill());

/**
 * Pastes `text` at a shell's prompt and then starts `claude`, which is a stub that records its environment.
 * @param {string[]} shell
 * @param {string} text
 * @returns {Promise<{starts: Record<string, string>[], files: string[], screen: string}>}
 */
async function paste(shell, text) {
  const home = mkdtempSync(join(tmpdir(), "varve-paste-"));
  const folder = join(home, "work");
  const log = join(home, "starts");
  mkdirSync(folder);
  const record = `fs.appendFileSync(process.env.HOME + "/starts", JSON.stringify(process.env) + "\\n")`;
  writeFileSync(join(home, "claude"), `#!/bin/sh\nexec '${process.execPath}' -e '${record}'\n`, { mode: 0o755 });
  const env = { HOME: home, PATH: `${home}:${process.env.PATH}`, TERM: "xterm", LANG: "C.UTF-8" };
  const terminal = spawn("python3", ["-c", "import pty, sys; pty.spawn(sys.argv[1:])", ...shell], {
    cwd: folder,
    env,
    timeout: 60_000,
  });
  let screen = "";
  terminal.stdout.on("data", (bytes) => {
    const wasReady = screen.includes(LINE_EDITOR_READY);
    screen += bytes;
    if (!wasReady && screen.includes(LINE_EDITOR_READY)) terminal.stdin.write(`${text}claude; exit\n`);
  });
  await once(terminal, "close");
  const lines = existsSync(log) ? readFileSync(log, "utf8").trim().split("\n") : [];
  const files = readdirSync(folder);
  rmSync(home, { recursive: true });
  return { starts: lines.map((line) => JSON.parse(line)), files, screen };
}

for (const shell of SHELLS) {
  test(`in ${shell[0]}, the shell snippets set their variables and run nothing`, async () => {
    const hostile = NAME + CONTROLS;
    const body = JSON.stringify({ url: `http://${hostile}`, key: hostile });
    const headers = { authorization: `Bearer ${KEY}`, "content-type": "application/json" };
    const response = await fetch(new URL("web/connect", server.url), { method: "POST", headers, body });
    const [claude, , , openai] = await response.json();
    const { starts, files, screen } = await paste(shell, claude.text + openai.text);
    assert.deepEqual(files, []);
    assert.doesNotMatch(screen, /not found|no matches/);
    assert.equal(starts.length, 1, screen);
    const [variables] = starts;
    assert.equal(variables.ANTHROPIC_MODEL, NAME);
    assert.equal(variables.ANTHROPIC_AUTH_TOKEN, hostile);
    assert.equal(variables.OPENAI_API_KEY, hostile);
    assert.equal(variables.OPENAI_BASE_URL, `http://${hostile}/v1`);
  });

  test(`in ${shell[0]}, all that \`varve connect\` prints runs nothing, and gives the next server no key`, async () => {
    const printed = execFileSync(VARVE, ["connect", "--url", server.url.href, "--api-key", KEY], { encoding: "utf8" });
    const { starts, files, screen } = await paste(shell, printed);
    assert.deepEqual(files, []);
    assert.equal(starts.length, 1, screen);
    assert.equal(starts[0].ANTHROPIC_MODEL, NAME);
    assert.equal(starts[0].VARVE_API_KEY, undefined);
  });
}
