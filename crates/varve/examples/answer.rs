//! Answers a question with `varve-engine` as a library.
//!
//! `cargo run --release --example answer -- "$(varve pull granite)" "Why is the sky blue?"`

use std::io::{self, Write};

use anyhow::{Result, bail};
use varve_engine::{Engine, Event, Model, Options, Request};
use varve_gguf::Gguf;
use varve_text::{Chat, ChatTemplate, Tokenizer, Utf8Stream};

const MAX_TOKENS: usize = 256;

fn main() -> Result<()> {
    let [path, question] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("expected MODEL.gguf QUESTION");
    };
    let gguf = Gguf::open(path)?;
    let (model, tokenizer) = (Model::load(&gguf)?, Tokenizer::load(gguf.metadata())?);

    let mut chat = Chat::default();
    chat.push("user", question);
    let prompt = tokenizer.encode_prompt(&ChatTemplate::load(gguf.metadata())?.render(&chat)?);
    let request = Request {
        sampling: model.sampling.into(),
        stop_tokens: model.stop_tokens.clone(),
        ..Request::new(prompt, MAX_TOKENS)
    };

    // The defaults take the best GPU, or the CPU if there is none.
    let engine = Engine::start(model, &Options::default(), &|_progress| {})?;
    let (mut text, mut out) = (Utf8Stream::default(), io::stdout());
    for event in engine.generate(request)? {
        if let Event::Token { token, .. } = event? {
            write!(out, "{}", text.push(tokenizer.bytes(token)))?;
            out.flush()?;
        }
    }
    Ok(writeln!(out, "{}", text.finish())?)
}
