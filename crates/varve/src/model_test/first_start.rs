//! The self-test at the first start of a model of the catalogue, where a failure only warns.

use std::time::{Duration, Instant};

use varve_engine::{Engine, Loading, Model, Options, SelfTestResult};

use super::{Outcome, Tasks, report_of};
use crate::model_arg::ModelArg;

/// The test is given up after this long, and not begun if the plan expects its first prompt alone to take longer.
const TIME_LIMIT: Duration = Duration::from_secs(20);

pub struct FirstStart {
    /// The model's name in the catalogue.
    name: &'static str,
}

impl FirstStart {
    /// A context that holds the test, even with a token for each byte of its text.
    pub const CONTEXT: usize = 1024;

    /// `None` for a model that is not tested unless the user asks for it.
    pub fn of(source: &ModelArg, model: &Model, options: &Options) -> Option<Self> {
        let entry = source.catalogue_entry(model).filter(|_| !options.machine.no_self_test)?;
        Some(FirstStart { name: &entry.name })
    }

    /// Tests the model unless this setup has a report. A failure is recalled at every start. In too short a context,
    /// the test waits for a later start.
    pub fn run(
        &self,
        engine: &mut Engine,
        options: &Options,
        tasks: impl FnOnce() -> Tasks,
        progress: &dyn Fn(Loading),
    ) {
        let name = self.name;
        let report = report_of(engine, options);
        let advice = |to_post: String| {
            format!(
                "Its answers may be wrong. If `varve doctor --self-test {name}` fails too, or they look wrong, please \
                 post {to_post}"
            )
        };
        match report.result() {
            Some(SelfTestResult::Failed) => {
                return tracing::warn!("{name} has failed its self-test. {}", advice(report.place()));
            }
            Some(SelfTestResult::Passed | SelfTestResult::Unfinished) => return,
            None => {}
        }
        let tasks = tasks();
        if engine.max_context() < tasks.tokens() {
            return;
        }
        let expected_seconds = tasks.tokens() as f64 / engine.plan().predicted.short_prompt_tok_s;
        let outcome = match expected_seconds > TIME_LIMIT.as_secs_f64() {
            true => Outcome { is_cut_short: true, ..Outcome::default() },
            false => super::run(engine, &tasks, Some(Instant::now() + TIME_LIMIT), progress),
        };
        let to_post = outcome.save(&report);
        let failures: Vec<_> =
            outcome.failures().map(|it| format!("{} ({})", it.part.name(), it.fact)).collect();
        if !failures.is_empty() {
            tracing::warn!("{name} fails its self-test: {}. {}", failures.join(", "), advice(to_post));
        } else if outcome.is_cut_short {
            let seconds = TIME_LIMIT.as_secs();
            tracing::info!(
                "the self-test of {name} would take over {seconds} s here; `varve doctor --self-test {name}` runs all of it"
            );
        } else {
            tracing::info!("{name} has passed its self-test");
        }
    }
}
