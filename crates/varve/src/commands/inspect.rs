//! `varve inspect`: what a model file holds, without running it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use varve_engine::{Model, Sampling};
use varve_gguf::{Gguf, Tensor, TensorInfo};

use crate::model_arg::ModelArg;
use crate::printable;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// List every metadata key
    #[arg(long)]
    metadata: bool,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
}

/// The lists come first, so that they show even for a file that cannot run.
pub fn run(args: &Args) -> Result<()> {
    let gguf = args.model.open()?;
    let out = &mut printable::stdout();
    if args.metadata {
        gguf.metadata().iter().try_for_each(|(key, value)| writeln!(out, "{key} = {value}"))?;
        writeln!(out)?;
    }
    if args.tensors {
        for Tensor { info: TensorInfo { name, shape, format }, data } in gguf.tensors() {
            writeln!(
                out,
                "{name:40} {format:8} {:24} {}",
                format!("{shape:?}"),
                HumanBytes(data.len() as u64)
            )?;
        }
        writeln!(out)?;
    }
    for (label, text) in describe(&Model::load(&gguf)?).into_iter().chain(storage(&gguf)) {
        writeln!(out, "{label:15} {text}")?;
    }
    Ok(())
}

fn describe(model: &Model) -> Vec<(&'static str, String)> {
    let program = &model.program;
    let attention: Vec<_> = program.layers.iter().filter_map(|layer| layer.attention()).collect();
    let sparse = attention.iter().filter(|attention| attention.indexer.is_some()).count();
    let sliding = attention.iter().filter(|attention| attention.sliding_window.is_some()).count();
    let kinds = [
        (program.layers.len() - attention.len(), "DeltaNet"),
        (attention.len() - sparse - sliding, "attention"),
        (sliding, "sliding-window attention"),
        (sparse, "sparse attention"),
    ];
    let kinds: Vec<_> =
        kinds.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}")).collect();
    let Sampling { temperature, top_k, top_p, min_p, .. } = model.sampling.into();
    let mut lines = vec![
        ("name", model.name.clone()),
        ("architecture", model.architecture.clone()),
        ("layers", format!("{} ({})", program.layers.len(), kinds.join(", "))),
        ("residual", format!("{} × {}", program.streams, program.hidden)),
    ];
    if let Some(moe) = program.layers.iter().find_map(|layer| layer.moe()) {
        let routing =
            format!("{} of {} experts in a layer, {} wide", moe.experts_used, moe.experts(), moe.gate.rows);
        lines.push(("routing", routing));
    }
    lines.extend([
        ("context", format!("{} tokens", HumanCount(program.context_length as u64))),
        (
            "vocabulary",
            format!("{} tokens; stops at {:?}", HumanCount(program.vocabulary() as u64), model.stop_tokens),
        ),
        ("sampling", format!("temperature {temperature}, top-k {top_k}, top-p {top_p}, min-p {min_p}")),
    ]);
    lines
}

/// The bytes and formats of each kind of weight; the kinds live in different places when the model runs.
fn storage(gguf: &Gguf) -> Vec<(&'static str, String)> {
    let mut kinds = BTreeMap::<&str, (u64, BTreeSet<&str>)>::new();
    for Tensor { info, data } in gguf.tensors() {
        let kind = match info.name.as_str() {
            name if name.contains("_exps.") => "experts",
            name if name.starts_with("per_layer_token_embd.") => "n-gram table",
            "token_embd.weight" => "embedding",
            _ => "dense weights",
        };
        let (bytes, formats) = kinds.entry(kind).or_default();
        *bytes += data.len() as u64;
        formats.insert(info.format.name());
    }
    let weights = kinds.into_iter().map(|(kind, (bytes, formats))| {
        (kind, format!("{} ({})", HumanBytes(bytes), Vec::from_iter(formats).join(" ")))
    });
    weights.chain(gguf.paths().iter().map(|path| ("file", path.display().to_string()))).collect()
}
