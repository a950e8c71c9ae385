//! Lowers whole passes of decode rows, from their inputs to their candidates. Nothing here touches a GPU.

use std::convert::Infallible;

use varve_device::{DraftVocabulary, Phase};

use crate::args::Address;
use crate::candidates::Picker;
use crate::lower::{Call, StepInputs};
use crate::stage::Stage;
use crate::step_io::StepIo;

/// What decode rows go through.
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
        let (step_io, has_head, input_width) =
            (StepIo::new(stage, rows), stage.has_head(), stage.input_width());
        let mut lowering = stage.lowering(Phase::Decode, rows, work);
        let draft = lowering.program.draft.as_ref().filter(|_| purpose != Purpose::Model);
        if let (Some(draft), Purpose::Draft(Some(vocabulary))) = (draft, purpose) {
            lowering.use_draft_head(draft, vocabulary);
        }
        let mut picker = Picker::reserve(&mut lowering);
        let copy = lowering.keep(step_io.picked);
        let at = |offset: usize| copy + offset as u64;
        lowering.inputs = StepInputs {
            rows: at(step_io.rows),
            input: at(step_io.input),
            ngram: at(step_io.ngram),
            policy: at(step_io.policy),
            kv_counts: at(StepIo::COUNTS),
            routing: at(step_io.routing),
            admissions: at(step_io.admissions),
            ..StepInputs::default()
        };
        lowering.copy("step in", copy, mapped, step_io.picked);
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
            picker.lower(&mut lowering, at(step_io.requests), mapped + step_io.picked as u64);
        } else {
            lowering.copy(
                "residual out",
                mapped + step_io.residual as u64,
                lowering.residual,
                step_io.bytes - step_io.residual,
            );
        }
        lowering.copy("counts out", mapped, copy, step_io.policy);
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
        let step_io = StepIo::new(stage, rows);
        let mut lowering = stage.lowering(Phase::Decode, rows, work);
        let mut picker = Picker::reserve(&mut lowering);
        picker.lower(&mut lowering, mapped + step_io.requests as u64, mapped + step_io.picked as u64);
        HeadPass {
            work_bytes: lowering.work.peak(),
            residual: lowering.residual,
            calls: lowering.calls,
            picker,
        }
    }
}
