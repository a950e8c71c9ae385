//! The command line: one file per verb under `commands`.

mod arguments;
mod commands;
mod console;
mod fit_estimate;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod guide;
mod home;
mod images;
mod loading;
mod log;
mod model_arg;
mod model_table;
mod model_test;
mod npy;
mod nvrtc;
mod options;
mod printable;
mod questions;
mod restart;
mod sampling_args;
mod server_client;
mod settings;
mod store;
pub mod strata_files;
mod system_info;
mod text_file;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

use commands::{
    bench, connect, doctor, inspect, launch, list, logits, monitor, perplexity, plan, ps, pull, remove, run,
    serve, stop, tokenize, unload,
};

const WITHOUT_VERB: &str = "With no command, varve looks at the PC, asks a few questions, downloads a model and serves \
    it; later starts reuse the answers, and offer every pulled model. --yes takes the recommendations, and the flags of `varve serve` override them. \
    Strata's engine command line (varve --serve --native FILE ...) works too.";

/// Runs large mixture-of-experts language models on a gaming PC.
#[derive(Parser)]
#[command(name = "varve", version, after_help = WITHOUT_VERB, override_usage = "varve [--yes]\n       varve <COMMAND>")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a message, or chat in the terminal; without a MODEL, the saved settings apply
    Run(run::Args),
    /// Serve one or more models with the OpenAI and Anthropic APIs
    Serve(serve::Args),
    /// Show where a model would be placed and how fast it would run, without downloading it
    Plan(plan::Args),
    /// Download a model, and print its path
    Pull(pull::Args),
    /// Show the models that can be pulled, which fit this PC, and which are here
    List,
    /// Remove pulled models
    Rm(remove::Args),
    /// Start a coding agent that uses the server, and first the server if none runs
    Launch(launch::Args),
    /// Print a client's settings for the running server
    Connect(connect::Args),
    /// Watch the running server: its speed, where its experts are, and what limits it
    Monitor(monitor::Args),
    /// Show the running server's models, and which are loaded
    Ps(ps::Args),
    /// Have the running server free the VRAM and RAM of a model, or of all
    Unload(unload::Args),
    /// Stop the running server
    Stop(stop::Args),
    /// Check the driver, GPUs, CPU, RAM, disk and models, or test that one model computes sense
    Doctor(doctor::Args),
    /// Describe a model file and check it for damage
    Inspect(inspect::Args),
    /// Measure the speed of prefill and decode
    Bench(bench::Args),
    /// Write the logits after each of some tokens to a NumPy file
    Logits(logits::Args),
    /// Measure how well a model predicts a text, and what a smaller KV format costs
    Perplexity(perplexity::Args),
    /// Print the token ids of a text
    Tokenize(tokenize::Args),
    /// Print a shell's completion script
    Completions {
        /// Which shell
        shell: Shell,
    },
}

fn command() -> clap::Command {
    arguments::with_config(Cli::command())
}

fn run_verb() -> anyhow::Result<()> {
    restart::await_gpu()?;
    let lines = arguments::parse(&command(), std::env::args_os().collect())?;
    match Cli::from_arg_matches(&lines[0].matches)?.command {
        Command::List => list::run(),
        Command::Rm(args) => remove::run(&args),
        Command::Launch(args) => launch::run(&args, &command()),
        Command::Connect(args) => connect::run(&args, &command()),
        Command::Monitor(args) => monitor::run(&args, &command()),
        Command::Ps(args) => ps::run(&args, &command()),
        Command::Unload(args) => unload::run(&args, &command()),
        Command::Stop(args) => stop::run(&args, &command()),
        Command::Doctor(args) => doctor::run(&args, &command()),
        Command::Run(args) => run::run(&args),
        Command::Serve(_) => {
            log::write_in_background()?;
            serve::run(&lines)
        }
        Command::Plan(args) => plan::run(&args),
        Command::Pull(args) => pull::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Logits(args) => logits::run(&args),
        Command::Perplexity(args) => perplexity::run(&args),
        Command::Tokenize(args) => tokenize::run(&args),
        Command::Completions { shell } => {
            // The generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "varve", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}

/// Runs the process's command line.
pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == restart::PROBE_ARGUMENT) {
        return restart::probe();
    }
    varve_os::limit_heaps();
    varve_os::refuse_power_throttling();
    log::start();
    let status = match run_verb() {
        Err(error) if !is_closed_pipe(&error) => {
            tracing::error!("{}", varve_hub::redact_urls(&format!("{error:#}")));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    };
    log::flush();
    if status == ExitCode::FAILURE {
        questions::keep_error_readable();
    }
    status
}

/// Whether the reader of the output has seen enough, as `head` does.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
