//! The chat in a terminal: line editing, a few commands, and Ctrl-C.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use varve_engine::{Canceller, Error};

use super::answer::Answerer;
use super::turns::Turns;

const HELP: &str = "Ctrl-C stops an answer, /clear starts over, and /exit or Ctrl-D leaves.";
/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// Cancels the answer that is being written. The first Ctrl-C takes it, and a second one ends the program.
static CANCELLER: Mutex<Option<Canceller>> = Mutex::new(None);

fn swap_canceller(canceller: Option<Canceller>) -> Option<Canceller> {
    std::mem::replace(&mut CANCELLER.lock().unwrap_or_else(PoisonError::into_inner), canceller)
}

pub fn run(answerer: &Answerer, mut turns: Turns) -> Result<()> {
    let interrupt = || match swap_canceller(None) {
        Some(canceller) => canceller.cancel(),
        None => std::process::exit(INTERRUPTED),
    };
    ctrlc::set_handler(interrupt).context("cannot catch Ctrl-C")?;
    // Editing happens on the terminal itself, so that redirected output holds only answers.
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
    tracing::info!("{}. {HELP}", answerer.engine.model().name);
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error).context("cannot read from the terminal"),
        };
        match line.trim() {
            "" => {}
            "/exit" | "/quit" | "/bye" => return Ok(()),
            "/clear" => turns.clear(),
            "/help" => tracing::info!("{HELP}"),
            message => take_turn(answerer, &mut turns, message)?,
        }
    }
}

fn take_turn(answerer: &Answerer, turns: &mut Turns, message: &str) -> Result<()> {
    let prompt = turns.prompt(message, answerer.tokenizer)?;
    let answer = answerer.answer(prompt.tokens.clone(), |canceller| drop(swap_canceller(Some(canceller))));
    swap_canceller(None);
    match answer {
        Ok(answer) => turns.record(message, prompt, &answer, answerer.tokenizer),
        Err(error) if matches!(error.downcast_ref(), Some(Error::PromptTooLong { .. })) => {
            tracing::error!("{error}, or /clear the conversation");
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
