//! `varve run`: one answer, or a chat in the terminal.

mod answer;
mod chat;
mod chat_args;
mod history;
mod input;
mod shown_text;
mod slash_command;

use std::sync::Arc;

use anyhow::{Context, Result};
use varve_engine::{Engine, Loading, Model, Options};
use varve_text::{AnswerOptions, Tokenizer};

use crate::console::Progress;
use crate::images::ImageArgs;
use crate::loading;
use crate::model_arg::ModelArg;
use crate::model_test::{FirstStart, Tasks};
use crate::options::EngineArgs;
use answer::AnswerPrinter;
use chat_args::{AnswerArgs, ChatArgs};
use history::ChatHistory;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The message to answer; piped text is added after a blank line. With neither, a terminal gets a chat
    prompt: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "no_think", "reasoning_effort"])]
    raw: bool,
    #[command(flatten)]
    images: ImageArgs,
    #[command(flatten)]
    chat: ChatArgs,
    #[command(flatten)]
    answer: AnswerArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

/// Everything that can be refused is checked before the weights are loaded, which may take minutes.
pub fn run(args: &Args) -> Result<()> {
    let mut options = args.engine.to_learning_options()?;
    if args.prompt.is_none() {
        // The one argument may have been meant as the prompt.
        args.model.check_name().context("the first argument is the model, as in `varve run MODEL PROMPT`")?;
    }
    let message = match input::message(args.prompt.as_deref())? {
        None if args.raw => Some(input::whole_input()?),
        message => message,
    };

    let gguf = args.model.open()?;
    let mut model = Model::load(&gguf)?;
    let images = args.images.read(&args.model, &mut model, &mut options)?;
    let tokenizer = &Arc::new(Tokenizer::load(gguf.metadata())?);
    let shown = images.count();
    let format = || loading::chat_format(&gguf, tokenizer);
    let history = || format().map(|format| ChatHistory::new(format, args.chat.opening(), shown));
    let self_test = FirstStart::of(&args.model, &model, &options);
    let start_engine = |model: Model, options: &Options| -> Result<Engine> {
        let mut engine = loading::start_engine(model, options)?;
        if let Some(test) = &self_test {
            let progress = Progress::new();
            let show = |Loading { task, done, total }| progress.show(task, done, total);
            test.run(&mut engine, options, || Tasks::new(tokenizer, format().ok().as_ref()), &show);
        }
        Ok(engine)
    };

    let Some(message) = message else {
        let history = history()?;
        let mut trial = history.prompt("Hello", tokenizer)?;
        images.place(&mut trial.tokens)?;
        let request = args.answer.request(&model, !trial.expects_reasoning)?;
        let engine = start_engine(model, &options)?;
        let printer = AnswerPrinter { engine, tokenizer, images, request };
        return chat::run(printer, history, args.answer.clone());
    };
    let (prompt, answer_options, is_plain_chat) = if args.raw {
        (tokenizer.encode_prompt(&message), AnswerOptions::default(), false)
    } else {
        let history = history()?;
        let prompt = history.prompt(&message, tokenizer)?;
        let answer_options = history.answer_options(&prompt);
        (prompt.tokens, answer_options, !prompt.expects_reasoning)
    };
    let request = args.answer.request(&model, is_plain_chat)?;
    let mut grown = prompt.clone();
    images.place(&mut grown)?;
    if let Some(max_tokens) = args.answer.max_tokens {
        let for_test = if self_test.is_some() { FirstStart::CONTEXT } else { 0 };
        loading::fit_context(&mut options, &model, for_test.max(grown.len() + max_tokens));
    }
    let printer = AnswerPrinter { engine: start_engine(model, &options)?, tokenizer, images, request };
    printer.answer(prompt, answer_options, |_| {}).map(drop)
}
