//! `varve bench`: speed on random tokens, so that no cache is flattered by a repeat.

mod chart;
mod image;
mod profile;
mod report;
mod report_files;
mod step_reads;
mod workload;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use varve_device::{MAX_DECODE_ROWS, PAGE_TOKENS};
use varve_engine::{Model, Options};

use crate::loading;
use crate::model_arg::ModelArg;
use crate::options::{EngineArgs, positive, positive_tokens, tokens};
use profile::Profile;
use report::{Report, RunInfo};
use workload::{BenchCase, Workload};

const DEFAULT_PROMPT: usize = 512;
/// What `--report` measures besides one client with the default prompt.
const LADDER_PROMPTS: [usize; 3] = [4096, 16384, 32768];
const LADDER_CLIENTS: [usize; 3] = [2, 4, 8];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Prompt tokens per client; a list measures each [default: 512]
    #[arg(long, value_name = "N[,N]", value_delimiter = ',', value_parser = positive_tokens)]
    prompt: Vec<usize>,
    /// Tokens that each client generates after its prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = tokens::<u32>)]
    generate: u32,
    /// Clients at once; a list measures each [default: 1]
    #[arg(long, value_name = "N[,N]", value_delimiter = ',', value_parser = positive)]
    clients: Vec<usize>,
    /// Give every step N rows per client, with drafts that are made and then rejected; a list measures each
    #[arg(long, value_name = "N[,N]", value_delimiter = ',', value_parser = positive)]
    window: Vec<usize>,
    /// Force each draft of the draft head to be accepted with probability P; a list measures each
    #[arg(long, value_name = "P[,P]", value_delimiter = ',', value_parser = probability)]
    #[arg(allow_negative_numbers = true, conflicts_with_all = ["window", "image_tokens"])]
    accept: Vec<f64>,
    /// Time the vision encoder on a random image of N tokens, in place of text; implies --vision
    #[arg(long = "picture-tokens", value_name = "N", value_parser = positive_tokens)]
    image_tokens: Option<usize>,
    /// Tokens generated before the first measurement, after one prompt chunk [default: as --generate]
    #[arg(long, value_name = "N", value_parser = tokens::<u32>)]
    warmup: Option<u32>,
    /// Decides the random tokens, and which drafts --accept makes right
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Time every kernel in an extra pass
    #[arg(long)]
    profile: bool,
    /// Print one JSON object per measurement, each on one line
    #[arg(long)]
    json: bool,
    /// Write Markdown, JSON and a chart to this folder; without --prompt and --clients, of a ladder of both
    #[arg(long, value_name = "FOLDER", num_args = 0..=1, default_missing_value = "varve-report")]
    report: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

impl Args {
    /// What to measure. A ladder keeps to the prompts that `context` holds.
    fn cases(&self, context: usize) -> Vec<BenchCase> {
        let generate = self.generate as usize;
        let or = |given: &[usize], default| if given.is_empty() { vec![default] } else { given.to_vec() };
        let sizes: Vec<_> = if self.report.is_some() && self.prompt.is_empty() && self.clients.is_empty() {
            let shortest = DEFAULT_PROMPT.min(context.saturating_sub(generate)).max(1);
            let longer = LADDER_PROMPTS.into_iter().filter(|prompt| prompt + generate <= context);
            let alone = [shortest].into_iter().chain(longer).map(|prompt| (prompt, 1));
            alone.chain(LADDER_CLIENTS.map(|clients| (shortest, clients))).collect()
        } else {
            let clients = or(&self.clients, 1);
            let with_clients = |prompt| clients.iter().map(move |&clients| (prompt, clients));
            or(&self.prompt, DEFAULT_PROMPT).into_iter().flat_map(with_clients).collect()
        };
        let mut cases = Vec::new();
        for (prompt, clients) in sizes {
            let plain = BenchCase { prompt, generate, clients, window: None, accept: None };
            cases.extend(self.window.iter().map(|&rows| BenchCase { window: Some(rows), ..plain }));
            cases.extend(self.accept.iter().map(|&chance| BenchCase { accept: Some(chance), ..plain }));
            if self.window.is_empty() && self.accept.is_empty() {
                cases.push(plain);
            }
        }
        cases
    }
}

fn probability(text: &str) -> Result<f64, String> {
    let chance = text.parse().ok().filter(|chance| (0.0..=1.0).contains(chance));
    chance.ok_or_else(|| "expected a probability from 0 to 1".to_owned())
}

/// Refuses `--accept` where there would be no drafts, before any weights are loaded.
fn require_drafts(model: &Model, options: &Options) -> Result<()> {
    ensure!(options.plan.window != Some(1), "--accept needs drafts, but a --spec below 2 turns them off");
    ensure!(
        model.program.draft.is_some() || options.model.mtp.is_some(),
        "--accept needs a draft head, since prompt lookup finds nothing in random tokens; this model has none, \
         and --mtp gives it one"
    );
    Ok(())
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = args.engine.to_options()?;
    args.report.as_deref().map(report_files::create_folder).transpose()?;
    let started = Instant::now();
    let mut model = args.model.load()?;
    if !args.accept.is_empty() {
        require_drafts(&model, &options)?;
    }
    options.model.vision |= args.image_tokens.is_some();
    options.model.image_max_tokens = options.model.image_max_tokens.or(args.image_tokens);
    args.model.load_vision_encoder(&mut model, &options)?;
    let cases = args.cases(options.plan.max_context.unwrap_or(model.program.context_length));
    let largest = |size: &dyn Fn(&BenchCase) -> usize| cases.iter().map(size).max().unwrap_or(1);
    let warmup = args.warmup.unwrap_or(args.generate) as usize;
    let needed = largest(&|case| case.prompt + case.generate);
    let context = loading::require_context(&mut options, &model, needed.max(1 + warmup))?;
    let batch = *options.plan.batch.get_or_insert(largest(&|case| case.clients).min(MAX_DECODE_ROWS));
    // Long prompts and many clients may come in different settings, which can then share one pool.
    let pool = largest(&|case| {
        case.clients.min(batch) * (case.prompt + case.generate).next_multiple_of(PAGE_TOKENS)
    });
    if pool < batch * context {
        options.plan.kv_tokens.get_or_insert(context.max(pool));
    }
    options.plan.window = options.plan.window.or(args.window.iter().copied().max());
    // No prompt comes twice, so swapping one out to the prefix cache would only take time from the next.
    options.plan.conversation_cache_mib.get_or_insert(0);
    let engine = loading::start_engine(model, &options)?;
    let run_info = RunInfo::of(&engine, &options, started.elapsed());

    let out = &mut io::stdout().lock();
    if !args.json {
        writeln!(out, "{run_info}")?;
    }
    if let Some(tokens) = args.image_tokens {
        return image::measure(&engine, tokens, args.profile)?.write(out, args.json);
    }
    let mut workload = Workload::new(&engine, args.seed);
    let prompt = largest(&|case| case.prompt).min(engine.spec().prefill_rows).min(context - warmup);
    // With accepted drafts in the warm-up, the controller has learned what rows cost when the measurement starts.
    let accept = args.accept.first().copied();
    workload.measure(BenchCase { prompt, generate: warmup, clients: 1, window: None, accept })?;
    let mut reports = Vec::new();
    for &case in &cases {
        let mut report = Report::new(&engine, &run_info, case, workload.measure(case)?)?;
        if args.profile {
            engine.set_profiling(true);
            report.profile = Some(Profile::new(case, workload.measure(case)?));
            engine.set_profiling(false);
        }
        if args.json {
            writeln!(out, "{}", serde_json::to_string(&report)?)?;
        } else {
            writeln!(out, "{report}")?;
        }
        reports.push(report);
    }
    if let Some(folder) = &args.report {
        report_files::write(folder, &run_info, &reports)?;
        tracing::info!("the report is in {}", folder.display());
    }
    Ok(())
}
