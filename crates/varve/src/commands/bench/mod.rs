//! `varve bench`: speed on random tokens, so that no cache is flattered by a repeat.

mod picture;
mod report;
mod workload;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Result, ensure};
use varve_device::MAX_GENERATED_ROWS;

use crate::loading::{self, ModelArg};
use crate::options::{EngineArgs, positive};
use report::{Machine, Profile, Report};
use workload::{Setting, Workload};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Prompt tokens per client; a list measures each
    #[arg(long, value_name = "N[,N]", default_value = "512", value_delimiter = ',', value_parser = positive)]
    prompt: Vec<usize>,
    /// Tokens that each client generates after its prompt
    #[arg(long, value_name = "N", default_value_t = 128)]
    generate: u32,
    /// Clients at once; a list measures each
    #[arg(long, value_name = "N[,N]", default_value = "1", value_delimiter = ',', value_parser = positive)]
    clients: Vec<usize>,
    /// Give every step N rows per client, with drafts that are made and then rejected; a list measures each
    #[arg(long, value_name = "N[,N]", value_delimiter = ',', value_parser = positive)]
    window: Vec<usize>,
    /// Time the vision tower on a random picture of N tokens, in place of text; implies --vision
    #[arg(long, value_name = "N", value_parser = positive)]
    picture_tokens: Option<usize>,
    /// Tokens generated before the first measurement, after one prompt chunk [default: as --generate]
    #[arg(long, value_name = "N")]
    warmup: Option<u32>,
    /// Decides the random tokens
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Time every kernel in an extra pass
    #[arg(long)]
    profile: bool,
    /// Print one JSON object per measurement, each on one line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = args.engine.to_options()?;
    let started = Instant::now();
    let mut model = args.model.load()?;
    options.vision |= args.picture_tokens.is_some();
    options.image_max_tokens = options.image_max_tokens.or(args.picture_tokens);
    args.model.load_tower(&mut model, &options)?;
    let largest = |counts: &[usize]| counts.iter().copied().max().unwrap_or(1);
    let generate = args.generate as usize;
    let warmup = args.warmup.map_or(generate, |tokens| tokens as usize);
    let needed = largest(&args.prompt) + generate;
    loading::fit_context(&mut options, &model, needed.max(1 + warmup));
    options.batch.get_or_insert(largest(&args.clients).min(MAX_GENERATED_ROWS));
    options.window = options.window.or(args.window.iter().copied().max());
    // No text comes twice, so parking one would only take time from the next.
    options.conversation_cache_mib.get_or_insert(0);
    let engine = loading::start_engine(model, &options)?;
    let machine = Machine::of(&engine, started.elapsed());
    let context = engine.max_context();
    ensure!(
        needed <= context,
        "--prompt and --generate need {needed} tokens, but the context holds {context}"
    );

    let out = &mut io::stdout().lock();
    if !args.json {
        writeln!(out, "{machine}")?;
    }
    if let Some(tokens) = args.picture_tokens {
        return picture::measure(&engine, tokens, args.profile)?.write(out, args.json);
    }
    let mut workload = Workload::new(&engine, args.seed);
    let warmup = warmup.min(context - 1);
    let prompt = largest(&args.prompt).min(engine.spec().prompt_rows).min(context - warmup);
    workload.measure(Setting { prompt, generate: warmup, clients: 1, window: None })?;
    let windows =
        if args.window.is_empty() { vec![None] } else { args.window.iter().copied().map(Some).collect() };
    for &prompt in &args.prompt {
        for (clients, window) in
            args.clients.iter().flat_map(|&clients| windows.iter().map(move |&window| (clients, window)))
        {
            let setting = Setting { prompt, generate, clients, window };
            let mut report = Report::new(&engine, &machine, setting, workload.measure(setting)?);
            if args.profile {
                engine.set_profiling(true);
                report.profile = Some(Profile::new(setting, workload.measure(setting)?));
                engine.set_profiling(false);
            }
            if args.json {
                writeln!(out, "{}", serde_json::to_string(&report)?)?;
            } else {
                writeln!(out, "{report}")?;
            }
        }
    }
    Ok(())
}
