//! The self-test of one model.

use anyhow::{Result, bail};
use varve_engine::{Loading, Model, Options};
use varve_hub::Name;
use varve_text::Tokenizer;

use super::{Findings, Verdict};
use crate::console::Progress;
use crate::model_arg::ModelArg;
use crate::model_test::{self, Finding, Part, Tasks};
use crate::{loading, store};

pub fn check(source: &ModelArg, mut options: Options, findings: &mut Findings) -> Result<()> {
    let gguf = source.open()?;
    let model = Model::load(&gguf)?;
    // The guided start pulls a model's draft head, and names it in the settings, which do not apply here.
    if options.model.mtp.is_none() && options.plan.window != Some(1) {
        let head = source.catalogue_entry(&model).and_then(|entry| entry.mtp.as_ref()?.parse::<Name>().ok());
        options.model.mtp = head.and_then(|head| store::open().ok()?.held(&head));
    }
    let tokenizer = Tokenizer::load(gguf.metadata())?;
    let chat = loading::chat_format(&gguf, &tokenizer).ok();
    let mut tasks = Tasks::new(&tokenizer, chat.as_ref()).with_far_copy(&model, &tokenizer, chat.as_ref());
    let needed = tasks.tokens();
    if loading::fit_context(&mut options, &model, needed) < needed && !tasks.far_copy.is_empty() {
        let advice =
            Verdict::Advice("without it, the test does not show how sparse attention chooses its tokens");
        findings.add(
            Part::FarCopy.name(),
            format!("left out, since it needs a context of {needed} tokens"),
            advice,
        )?;
        tasks.far_copy.clear();
    }
    loading::require_context(&mut options, &model, tasks.tokens())?;

    let mut engine = loading::start_engine(model, &options)?;
    let progress = Progress::new();
    let show = |Loading { task, done, total }| progress.show(task, done, total);
    let outcome = model_test::run(&mut engine, &tasks, None, &show);
    drop(progress);
    let to_post = outcome.save(&model_test::report_of(&engine, &options));
    for finding in &outcome.findings {
        findings.add(
            finding.part.name(),
            &finding.fact,
            verdict(finding, engine.plan().gpus().next().is_some()),
        )?;
    }
    if outcome.failures().next().is_some() {
        bail!("the model fails its self-test. If it is a published one, please post {to_post}");
    }
    Ok(())
}

fn verdict(finding: &Finding, uses_gpu: bool) -> Verdict {
    Verdict::Fault(String::from(match finding.part {
        _ if finding.has_passed => return Verdict::Fine,
        Part::Drafts => {
            "a poor draft head changes no answer, and only costs memory and time: --spec 0 leaves it out"
        }
        _ if uses_gpu => {
            "the file is damaged, or varve misreads it; --gpu none shows whether the GPU is at fault"
        }
        _ => "the file is damaged, or varve misreads it",
    }))
}
