//! A model's Markdown with its formulas, through the page's route to a tree that is not much larger than the text.
#![no_main]

use std::panic;
use std::sync::LazyLock;

use axum::Router;
use katex::KatexContext;
use katex::macros::builtins::BUILTIN_MACROS;
use libfuzzer_sys::fuzz_target;
use varve_fuzz::server::{RUNTIME, post, start};
use varve_fuzz::write_seeds;

const MAX_GROWTH: usize = 200;
/// What repeated addresses of links may add to any text.
const LINK_BYTES: usize = 256 << 10;
/// The same for the cells that fill up a table's short rows.
const CELL_BYTES: usize = 4 << 20;
const TEXTS: [&str; 4] = [
    "# A *b* ~~c~~\n\n1. [x] `d`\n   > e <br>\n\n```rust,f\n$g$\n```\n\n<div>\n$h$\n\n    $$\n---",
    "a|b\n:-:|-:\n$P(A|B)$|[c][d]\n\n[d]: http://e/$f$ 'g'\n![h](https://i) <j@k.org> www.l.org &#xf8fe;0\u{f8fe}",
    "> $$\n> \\frac a2 \\\\[2pt] x^2_i'\n> $$\n\nIt costs $5, or ${a}$ \\[1\\] \\(é\\) \\$\r\n\\[\n\\text{a $b$}",
    r"$$\left(\verb|a|\middle|\kern1em\color{#f00}\char`a\sqrt[3]{\big[}\right.\tag{1}$$",
];

static ROUTER: LazyLock<Router> = LazyLock::new(|| start(None).router());

/// libFuzzer cannot guess a name that is looked up by its hash, so there is a seed for each one that KaTeX knows.
fn seeds() -> Vec<String> {
    let context = KatexContext::default();
    let commands = context.functions.keys().map(String::as_str).chain(BUILTIN_MACROS.keys().copied());
    let environment = |name| format!(r"$$\begin{{{name}}}{{c}}a&b\\ \hline c\end{{{name}}}$$");
    let formulas = commands.map(|command| format!("$${command}{{1em}}{{a}}{{b}}$$"));
    formulas.chain(context.environments.keys().map(environment)).chain(TEXTS.map(String::from)).collect()
}

fn init() {
    // The server catches KaTeX's panics, which libFuzzer's hook would make fatal. Any other one gives the status 500.
    drop(panic::take_hook());
    write_seeds("markdown", seeds());
}

fuzz_target!(init: init(), |data: &[u8]| {
    let tree = RUNTIME.block_on(post(&ROUTER, "/web/markdown", data));
    let cells = if data.contains(&b'|') { CELL_BYTES } else { 0 };
    assert!(tree.len() <= MAX_GROWTH * data.len() + LINK_BYTES + cells, "the tree has {} bytes", tree.len());
});
