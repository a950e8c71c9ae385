//! The self-test of a model: whether its weights, as varve reads and runs them, predict a text and copy a list.
//!
//! The engine's own self-test compares a GPU with the CPU, so it cannot see a mistake that both share, such as a tensor
//! that is read in the wrong order. docs/models.md has the measurements behind the limits.

mod first_start;
mod measure;
mod report;
mod tasks;
#[cfg(test)]
mod tests;

use std::time::Instant;

use varve_device::DraftCounts;
use varve_engine::{Engine, Loading};

pub use first_start::FirstStart;
use measure::{Scorer, Stop};
pub use report::report_of;
pub use tasks::Tasks;
use tasks::{PromptFormat, Task};

const MIN_COPIED_SHARE: f64 = 0.75;
/// Of the head's first drafts.
const MIN_ACCEPTED_SHARE: f64 = 0.25;

#[derive(Clone, Copy, Debug)]
pub enum Part {
    Text,
    Copy,
    FarCopy,
    Drafts,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Part::Text => "text",
            Part::Copy => "copy",
            Part::FarCopy => "far copy",
            Part::Drafts => "drafts",
        }
    }
}

/// The result of one part of the test.
#[derive(Debug)]
pub struct Finding {
    pub part: Part,
    pub fact: String,
    pub has_passed: bool,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    /// Whether the deadline came before the end.
    pub is_cut_short: bool,
}

impl Outcome {
    pub fn failures(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| !finding.has_passed)
    }

    /// Measures one part in each of its formats, until it passes in one. `measure` gives the score in words, and whether
    /// that passes. `limit` is how the report states what passes.
    fn add(
        &mut self,
        part: Part,
        formats: &[(PromptFormat, Task)],
        limit: String,
        mut measure: impl FnMut(&Task) -> Result<(String, bool), Stop>,
    ) {
        let mut scores = Vec::new();
        let mut has_passed = false;
        for (format, task) in formats {
            match measure(task) {
                Ok((score, passes)) => {
                    scores.push(format!("{score} {format}"));
                    has_passed = passes;
                }
                Err(Stop::Deadline) => self.is_cut_short = true,
                Err(Stop::Failed(error)) => scores.push(format!("an error {format} ({error})")),
            }
            if has_passed || self.is_cut_short {
                break;
            }
        }
        if !scores.is_empty() {
            let fact = format!("{}; {limit}", scores.join(", "));
            self.findings.push(Finding { part, fact, has_passed });
        }
    }
}

/// Runs the test, and leaves no trace of it in the engine. After the `deadline`, only the steps under way are finished.
pub fn run(
    engine: &mut Engine,
    tasks: &Tasks,
    deadline: Option<Instant>,
    progress: &dyn Fn(Loading),
) -> Outcome {
    engine.without_recording(|engine| {
        let scorer = Scorer { engine, deadline };
        let mut outcome = Outcome::default();
        let report = |done| progress(Loading { task: "testing the model", done, total: 4 });

        report(0);
        let model = engine.model();
        let file_bytes = model.weights.files.iter().map(|file| file.len() as u64).sum();
        let max_bits = max_bits_per_byte(&model.architecture, file_bytes);
        outcome.add(Part::Text, &tasks.text, format!("at most {max_bits} passes"), |task| {
            let bits = scorer.bits_per_byte(task)?;
            Ok((format!("{bits:.2} bits per byte"), bits <= max_bits))
        });

        for (done, part, formats) in [(1, Part::Copy, &tasks.copy), (2, Part::FarCopy, &tasks.far_copy)] {
            report(done);
            outcome.add(part, formats, at_least(MIN_COPIED_SHARE), |task| {
                let copied = scorer.copied_words(task)?;
                let words = task.pieces.len();
                Ok((format!("{copied} of {words} words"), copied as f64 >= MIN_COPIED_SHARE * words as f64))
            });
        }

        report(3);
        if engine.model().program.draft.is_some() {
            outcome.add(Part::Drafts, &tasks.text[..1], at_least(MIN_ACCEPTED_SHARE), |task| {
                let DraftCounts { accepted, proposed } = scorer.head_drafts(task)?;
                let passes = accepted as f64 >= MIN_ACCEPTED_SHARE * proposed.max(1) as f64;
                Ok((format!("{accepted} of the draft head's {proposed} accepted"), passes))
            });
        } else if deadline.is_none() && engine.spec().window > 1 {
            // Lookup has no weights that could be wrong, so a start does not wait for its count.
            outcome.add(Part::Drafts, &tasks.copy[..1], "there is no draft head".to_owned(), |task| {
                let DraftCounts { accepted, proposed } = scorer.lookup_drafts(task)?;
                Ok((format!("{accepted} of prompt lookup's {proposed} accepted for a copy"), true))
            });
        }
        outcome
    })
}

/// A larger model must do better, since it could be damaged and still match a small one. Each limit lies 0.14 above a
/// model that is small for its class: SmolLM2-135M, and Granite with 1.4 GB.
fn max_bits_per_byte(architecture: &str, file_bytes: u64) -> f64 {
    match (architecture, file_bytes) {
        // It is known to predict badly any text that is not its own. Random weights still need far more than this.
        ("gpt-oss", _) => 2.5,
        (_, ..1_000_000_000) => 1.3,
        _ => 1.15,
    }
}

fn at_least(share: f64) -> String {
    format!("at least {:.0}% passes", 100.0 * share)
}
