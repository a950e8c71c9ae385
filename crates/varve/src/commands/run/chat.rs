//! The chat in a terminal: line editing, a few commands, and Ctrl-C.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::crossterm::{event, terminal};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use varve_engine::{Canceller, Error, Request};

use super::answer::AnswerPrinter;
use super::chat_args::AnswerArgs;
use super::history::ChatHistory;
use super::slash_command::{self, HELP, SlashCommand};

/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 130;
/// Input that follows within this time belongs to the same paste.
const PASTE_GAP: Duration = Duration::from_millis(50);

/// Cancels the answer that is being written. The first Ctrl-C takes it, and a second one ends the program.
static CANCELLER: Mutex<Option<Canceller>> = Mutex::new(None);

fn swap_canceller(canceller: Option<Canceller>) -> Option<Canceller> {
    std::mem::replace(&mut CANCELLER.lock().unwrap_or_else(PoisonError::into_inner), canceller)
}

pub fn run(mut printer: AnswerPrinter, mut history: ChatHistory, mut settings: AnswerArgs) -> Result<()> {
    let interrupt = || match swap_canceller(None) {
        Some(canceller) => canceller.cancel(),
        None => std::process::exit(INTERRUPTED),
    };
    ctrlc::set_handler(interrupt).context("cannot catch Ctrl-C")?;
    // Editing happens on the terminal itself, so that redirected output holds only answers.
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
    // There is nothing to complete, and a tab in pasted text must not be lost.
    editor.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::Insert(1, "\t".into()));
    tracing::info!(
        "{}. Ctrl-C stops an answer, /help lists the commands, and Ctrl-D leaves.",
        printer.engine.model().name
    );
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                // The editor has dropped the text so far. The rest of a paste would be sent as if it were all of it.
                let _ = discard_pending_input();
                tracing::error!("that input is not UTF-8 and was not sent; check the terminal's encoding");
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error).context("cannot read from the terminal"),
        };
        match slash_command::parse(&line) {
            None if line.trim().is_empty() => {}
            None => take_turn(&mut printer, &mut history, &settings, &line)?,
            Some(Err(complaint)) => tracing::error!("{complaint}"),
            Some(Ok(SlashCommand::Exit)) => return Ok(()),
            Some(Ok(SlashCommand::Clear)) => history.clear(),
            Some(Ok(SlashCommand::Help)) => tracing::info!("{HELP}"),
            Some(Ok(SlashCommand::System(text))) => history.set_system(&text),
            Some(Ok(SlashCommand::Think(effort))) => history.set_effort(effort),
            Some(Ok(SlashCommand::Set(flag, value))) => {
                settings.set(&flag, &value).unwrap_or_else(|error| tracing::error!("{error}"));
            }
            Some(Ok(SlashCommand::ShowSettings)) => {
                let thinks = history.prompt("Hello", printer.tokenizer).is_ok_and(|it| it.expects_reasoning);
                show(&settings.request(printer.engine.model(), !thinks)?);
            }
        }
    }
}

fn show(Request { sampling, max_tokens, .. }: &Request) {
    tracing::info!(
        "temperature {}, top-k {}, top-p {}, min-p {}, repeat-penalty {}, repeat-last-n {}, presence-penalty {}, \
         frequency-penalty {}, max-tokens {max_tokens}, seed {}",
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
        sampling.repeat_penalty,
        sampling.repeat_window,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.seed.map_or("random".to_owned(), |seed| seed.to_string()),
    );
}

fn discard_pending_input() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    while event::poll(PASTE_GAP).unwrap_or(false) && event::read().is_ok() {}
    terminal::disable_raw_mode()
}

fn take_turn(
    printer: &mut AnswerPrinter,
    history: &mut ChatHistory,
    settings: &AnswerArgs,
    message: &str,
) -> Result<()> {
    let prompt = match history.prompt(message, printer.tokenizer) {
        Ok(prompt) => prompt,
        // One message that the template refuses should not cost the conversation.
        Err(error) => {
            tracing::error!("{error}");
            return Ok(());
        }
    };
    // The model's recommended sampling depends on whether it thinks.
    printer.request = settings.request(printer.engine.model(), !prompt.expects_reasoning)?;
    let options = history.answer_options(&prompt);
    let answer =
        printer.answer(prompt.tokens.clone(), options, |canceller| drop(swap_canceller(Some(canceller))));
    swap_canceller(None);
    match answer {
        Ok(answer) => history.record(message, prompt, &answer, printer.tokenizer),
        Err(error) if matches!(error.downcast_ref(), Some(Error::PromptTooLong { .. })) => {
            tracing::error!("{error}, or /clear the conversation");
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
