//! Lowers whole passes of generated rows, from their inputs to their candidates. Nothing here touches a card.

use std::convert::Infallible;

use varve_device::{DraftVocabulary, Role};

use crate::args::Address;
use crate::candidates::Picker;
use crate::letter::Letter;
use crate::lower::{Call, StepInputs};
use crate::stage::Stage;

/// What generated rows go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Model,
    /// With no vocabulary, only as far as the head's KV cache.
    Draft(Option<DraftVocabulary>),
}

impl Purpose {
    pub fn all(stage: &Stage) -> Vec<Purpose> {
        let drafts = [None, Some(DraftVocabulary::Common), Some(DraftVocabulary::Whole)].map(Purpose::Draft);
        let drafts = stage.program.draft_of(&stage.spec.layers).into_iter().flat_map(|_| drafts);
        [Purpose::Model].into_iter().chain(drafts).collect()
    }
}

/// The calls of a whole step.
pub struct StepPass {
    pub calls: Vec<Call>,
    pub work_bytes: usize,
    pub picker: Picker,
}

impl StepPass {
    pub fn lower(
        stage: &mut Stage,
        (purpose, rows): (Purpose, usize),
        work: Address,
        mapped: Address,
    ) -> Self {
        let (letter, has_head, input_width) =
            (Letter::new(stage, rows), stage.has_head(), stage.input_width());
        let mut lowering = stage.lowering(Role::Generated, rows, work);
        let draft = lowering.program.draft.as_ref().filter(|_| purpose != Purpose::Model);
        if let (Some(draft), Purpose::Draft(Some(vocabulary))) = (draft, purpose) {
            lowering.use_draft_head(draft, vocabulary);
        }
        let mut picker = Picker::reserve(&mut lowering);
        let copy = lowering.keep(letter.picked);
        let at = |offset: usize| copy + offset as u64;
        lowering.inputs = StepInputs {
            rows: at(letter.rows),
            input: at(letter.input),
            ngram: at(letter.ngram),
            policy: at(letter.policy),
            kv_counts: at(Letter::COUNTS),
            routing: at(letter.routing),
            admissions: at(letter.admissions),
            ..StepInputs::default()
        };
        lowering.copy("step in", copy, mapped, letter.picked);
        if let (Some(draft), Purpose::Draft(None)) = (draft, purpose) {
            lowering.fill_draft_cache(draft, lowering.inputs.input, 0);
            return StepPass { work_bytes: lowering.work.peak(), calls: lowering.calls, picker };
        }
        if let Some(draft) = draft {
            lowering.draft_layer(draft);
        } else {
            lowering.allow_prefetch();
            lowering.load_residual(input_width);
            for layer in lowering.spec.layers.clone() {
                let Ok(()) = lowering.layer::<Infallible>(layer, |_, _| Ok(()));
            }
            lowering.feed_draft_head();
        }
        if has_head {
            picker.lower(&mut lowering, at(letter.requests), mapped + letter.picked as u64);
        } else {
            lowering.copy(
                "residual out",
                mapped + letter.residual as u64,
                lowering.residual,
                letter.bytes - letter.residual,
            );
        }
        lowering.copy("counts out", mapped, copy, letter.policy);
        StepPass { work_bytes: lowering.work.peak(), calls: lowering.calls, picker }
    }
}

/// The calls of the head alone, for rows of a prompt.
pub struct HeadPass {
    pub calls: Vec<Call>,
    pub work_bytes: usize,
    pub residual: Address,
    pub picker: Picker,
}

impl HeadPass {
    /// The most rows in a pass.
    pub const ROWS: usize = 8;

    pub fn lower(stage: &mut Stage, rows: usize, work: Address, mapped: Address) -> Self {
        let letter = Letter::new(stage, rows);
        let mut lowering = stage.lowering(Role::Generated, rows, work);
        let mut picker = Picker::reserve(&mut lowering);
        picker.lower(&mut lowering, mapped + letter.requests as u64, mapped + letter.picked as u64);
        HeadPass {
            work_bytes: lowering.work.peak(),
            residual: lowering.residual,
            calls: lowering.calls,
            picker,
        }
    }
}
