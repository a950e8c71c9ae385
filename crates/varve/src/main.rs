//! The command line: one file per verb under `commands`.

mod commands;
mod console;
mod home;
mod loading;
mod npy;
mod options;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use commands::{bench, inspect, logits, pull, run, serve, tokenize};

/// Runs large mixture-of-experts language models on a gaming PC.
#[derive(Parser)]
#[command(name = "varve", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a message, or chat in the terminal
    Run(run::Args),
    /// Serve the OpenAI and Anthropic APIs
    Serve(serve::Args),
    /// Download a model, and print its path
    Pull(pull::Args),
    /// Describe a model file and check it for damage
    Inspect(inspect::Args),
    /// Measure the speed of reading a prompt and of generating
    Bench(bench::Args),
    /// Write the logits after each of some tokens to a NumPy file
    Logits(logits::Args),
    /// Print the token ids of a text
    Tokenize(tokenize::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    console::start_log();
    let result = match cli.command {
        Command::Run(args) => run::run(&args),
        Command::Serve(args) => serve::run(args),
        Command::Pull(args) => pull::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Logits(args) => logits::run(&args),
        Command::Tokenize(args) => tokenize::run(&args),
    };
    match result {
        Err(error) if !is_closed_pipe(&error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Whether the reader of the output has seen enough, as `head` does.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
