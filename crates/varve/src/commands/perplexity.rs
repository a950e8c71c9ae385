//! `varve perplexity`: how well the model predicts a text, and how far other formats move its predictions.

use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};
use varve_device::Candidates;
use varve_engine::{DenseQuant, Event, Feed, KvFormat, Model, Options, ScoreRequest};
use varve_text::Tokenizer;

use crate::console::Progress;
use crate::loading;
use crate::model_arg::ModelArg;
use crate::options::{EngineArgs, positive_tokens};
use crate::text_file;

/// Tokens of a reference distribution that are kept. The others count as one, since all would take gigabytes.
const KEPT_TOKENS: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// UTF-8 text
    #[arg(long, value_name = "TEXT")]
    file: PathBuf,
    /// Tokens in a window; each is read afresh, and its second half is scored
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = positive_tokens)]
    window: usize,
    /// KV formats, or dense-q8_0 for --dense-quant q8_0, to measure too, each with its KL divergence from the options given
    #[arg(long, value_name = "FORMAT[,FORMAT]", value_delimiter = ',')]
    against: Vec<Variant>,
    #[command(flatten)]
    engine: EngineArgs,
}

/// One change of the options, whose cost is measured.
#[derive(Clone, Copy)]
enum Variant {
    Kv(KvFormat),
    Dense(DenseQuant),
}

impl FromStr for Variant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("dense-") {
            Some(format) => {
                format.parse().map(Variant::Dense).map_err(|error| format!("{error} after dense-"))
            }
            None => text.parse().map(Variant::Kv).map_err(|error| format!("{error}, or dense-q8_0")),
        }
    }
}

impl Variant {
    fn name(self) -> String {
        match self {
            Variant::Kv(format) => format.to_string(),
            Variant::Dense(format) => format!("dense-{format}"),
        }
    }

    fn applied_to(self, options: &Options) -> Options {
        let mut changed = options.clone();
        match self {
            Variant::Kv(format) => changed.plan.kv = format,
            Variant::Dense(format) => changed.model.dense_quant = format,
        }
        changed
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut options = args.engine.to_options()?;
    let text = text_file::read(Some(&args.file))?;
    let gguf = args.model.open()?;
    let model = Model::load(&gguf)?;
    let tokens = Tokenizer::load(gguf.metadata())?.encode_prompt(&text);
    let window = args.window.min(tokens.len());
    ensure!(window >= 4, "a window needs at least 4 tokens, but {} gives {window}", args.file.display());
    let has_head = options.model.mtp.take().is_some();
    if has_head || options.plan.window.is_some_and(|rows| rows > 1) || options.spec_min_p.is_some() {
        tracing::warn!("--spec, --spec-min-p and --mtp have no effect on given tokens");
    }
    options.plan.window = Some(1);
    loading::require_context(&mut options, &model, window)?;

    let out = &mut io::stdout().lock();
    let mut reference = Vec::new();
    let baseline = perplexity(&model, &options, &tokens, window, |_, best| reference.push(best))?;
    writeln!(out, "{} tokens scored in {} windows of {window}", reference.len(), tokens.len() / window)?;
    let width = args.against.iter().map(|variant| variant.name().len()).fold(6, usize::max);
    writeln!(out, "{:<width$} perplexity    change   KL divergence   same top token", "kv")?;
    writeln!(out, "{:<width$} {baseline:10.4}", options.plan.kv)?;
    for &variant in &args.against {
        let options = variant.applied_to(&options);
        let name = variant.name();
        let mut expected = reference.iter();
        let mut total = 0.0;
        let mut agreements = 0;
        let measured = perplexity(&model, &options, &tokens, window, |logits, own| {
            let Some(expected) = expected.next() else { return };
            total += divergence(expected, logits, own.log_total);
            agreements += usize::from(expected.best[0].token == own.best[0].token);
        })?;
        let change = 100.0 * (measured / baseline - 1.0);
        let count = reference.len() as f64;
        let mean = total / count;
        let agreement = 100.0 * agreements as f64 / count;
        writeln!(out, "{name:<width$} {measured:10.4} {change:+8.2}% {mean:15.5} {agreement:15.1}%")?;
    }
    Ok(())
}

/// Over the second half of each whole window. `on_row` gets each scored row's logits and its best tokens.
fn perplexity(
    model: &Model,
    options: &Options,
    tokens: &[u32],
    window: usize,
    mut on_row: impl FnMut(&[f32], Candidates),
) -> Result<f64> {
    let engine = loading::start_engine(model.clone(), options)?;
    let progress = Progress::new();
    let first_row = window / 2 - 1;
    let mut negative_log_likelihood = 0.0;
    let mut count = 0;
    for tokens_of_window in tokens.chunks_exact(window) {
        let read = tokens_of_window[..window - 1].to_vec();
        let mut next_tokens = tokens_of_window[first_row + 1..].iter();
        for event in engine.logits(ScoreRequest {
            images: Vec::new(),
            tokens: read,
            feed: Feed::Prefill,
            first_row,
            with_drafts: false,
        })? {
            let Event::Logits(logits) = event? else { continue };
            let Some(&next) = next_tokens.next() else { break };
            let best = Candidates::pick(&logits, KEPT_TOKENS, &[], None);
            negative_log_likelihood += f64::from(best.log_total - logits[next as usize]);
            count += 1;
            progress.show("scoring tokens", count, (tokens.len() / window * (window - 1 - first_row)) as u64);
            on_row(&logits, best);
        }
    }
    Ok((negative_log_likelihood / count as f64).exp())
}

/// KL(reference ‖ other) in nats, over the reference's best tokens and one bin for the rest.
fn divergence(reference: &Candidates, logits: &[f32], log_total: f32) -> f64 {
    let mut sum = 0.0;
    let mut rest = [1.0, 1.0];
    for candidate in &reference.best {
        let logs = [candidate.logit - reference.log_total, logits[candidate.token as usize] - log_total]
            .map(f64::from);
        sum += logs[0].exp() * (logs[0] - logs[1]);
        rest = [rest[0] - logs[0].exp(), rest[1] - logs[1].exp()];
    }
    // Below this the rest is only the rounding of the sums.
    let [own, other] = rest.map(|rest: f64| rest.max(1e-6));
    sum + own * (own / other).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_divergence_merges_the_tokens_that_were_not_kept() {
        let [reference, other] = [[0.5f32, 0.3, 0.2], [0.25, 0.25, 0.5]].map(|row| row.map(f32::ln));
        let of = |kept| divergence(&Candidates::pick(&reference, kept, &[], None), &other, 0.0);
        assert!((of(3) - (0.5 * 2f64.ln() + 0.3 * 1.2f64.ln() + 0.2 * 0.4f64.ln())).abs() < 1e-5);
        assert!((of(1) - (0.5 * 2f64.ln() + 0.5 * (0.5f64 / 0.75).ln())).abs() < 1e-5);
    }
}
