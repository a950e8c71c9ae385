//! A stage that runs on the CPU.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use varve_device::{
    Counters, Device, DeviceError, DraftVocabulary, Image, KernelTime, LogitsResult, NgramTable, Op,
    OpenDrafts, Phase, Program, StageSpec, Step, StepOutput, Stored,
};

use crate::Pool;
use crate::arena::Arena;
use crate::ops::{
    AttentionState, Context, DeltaNetState, NgramState, Residuals, add_block, feed_forward, hand_over, head,
    merge, mix, moe,
};
use crate::vision_encoder::Encoding;

/// Runs a range of a program's layers on a [`Pool`], reading the weights where they lie.
///
/// A row's result does not depend on the number of threads, on the other rows of its step or on its phase.
pub struct CpuDevice {
    program: Arc<Program>,
    spec: StageSpec,
    /// One for each of the stage's layers, and then for the draft head's.
    states: Vec<LayerState>,
    drafts: OpenDrafts,
    /// Present with a draft head.
    residuals: Option<Residuals>,
    context: Context,
    /// The residual, and what passes between a mix and its block.
    rows: Arena,
    profile: Profile,
}

/// What a layer's ops keep from step to step.
#[derive(Default)]
struct LayerState {
    ngram: Option<NgramState>,
    delta_net: Option<DeltaNetState>,
    attention: Option<AttentionState>,
}

impl LayerState {
    fn new(ops: &[Op], spec: &StageSpec) -> Result<Self, DeviceError> {
        let mut state = LayerState::default();
        for op in ops {
            let is_repeated = match op {
                Op::Ngram(op) => state.ngram.replace(NgramState::new(op, spec)?).is_some(),
                Op::DeltaNet(op) => state.delta_net.replace(DeltaNetState::new(op, spec)?).is_some(),
                Op::Attention(op) => state.attention.replace(AttentionState::new(op, spec)?).is_some(),
                Op::Mix(_) | Op::Moe(_) | Op::FeedForward(_) => false,
            };
            if is_repeated {
                return Err(DeviceError::Unsupported(format!("a layer has two {} ops", name_of(op))));
            }
        }
        Ok(state)
    }

    fn run(
        &mut self,
        context: &mut Context,
        profile: &mut Profile,
        ops: &[Op],
        step: &Step,
        rows: [&mut [f32]; 4],
    ) {
        let [residual, x, y, weights] = rows;
        for op in ops {
            profile.time(name_of(op), || {
                const BUILT: &str = "an op's state is built with its layer";
                match op {
                    Op::Ngram(op) => {
                        return self.ngram.as_mut().expect(BUILT).run(context, op, step, residual);
                    }
                    Op::Mix(op) => return mix(context, op, residual, x, weights),
                    Op::DeltaNet(op) => self.delta_net.as_mut().expect(BUILT).run(context, op, step, x, y),
                    Op::Attention(op) => self.attention.as_mut().expect(BUILT).run(context, op, step, x, y),
                    Op::Moe(op) => moe(context, op, x, y),
                    Op::FeedForward(op) => feed_forward(context, op, x, y),
                }
                add_block(context, residual, weights, y);
            });
        }
    }
}

fn name_of(op: &Op) -> &'static str {
    match op {
        Op::Ngram(_) => "n-gram",
        Op::Mix(_) => "mix",
        Op::DeltaNet(_) => "DeltaNet",
        Op::Attention(_) => "attention",
        Op::Moe(_) => "MoE",
        Op::FeedForward(_) => "feed-forward",
    }
}

#[derive(Default)]
struct Profile {
    is_enabled: bool,
    /// Calls and seconds.
    totals: BTreeMap<&'static str, (u64, f64)>,
}

impl Profile {
    fn time<R>(&mut self, name: &'static str, work: impl FnOnce() -> R) -> R {
        let start = self.is_enabled.then(Instant::now);
        let result = work();
        if let Some(start) = start {
            let (calls, seconds) = self.totals.entry(name).or_default();
            *calls += 1;
            *seconds += start.elapsed().as_secs_f64();
        }
        result
    }
}

impl CpuDevice {
    /// Reserves the stage's recurrent state and KV pages, which take up RAM only once they are written.
    pub fn new(program: Arc<Program>, spec: StageSpec, pool: Arc<Pool>) -> Result<Self, DeviceError> {
        let layers = program.layers.get(spec.layers.clone()).ok_or_else(|| {
            DeviceError::Unsupported(format!(
                "layers {:?} of a model with {}",
                spec.layers,
                program.layers.len()
            ))
        })?;
        let draft = program.draft_of(&spec.layers);
        let layers = layers.iter().chain(draft.map(|draft| &draft.layer));
        let states = layers.map(|layer| LayerState::new(&layer.ops, &spec)).collect::<Result<_, _>>()?;
        let residuals = draft.map(|_| Residuals::new(&program, &spec)).transpose()?;
        let context = Context::new(&program, pool);
        let (drafts, rows) = (OpenDrafts::new(spec.sequences), Arena::default());
        Ok(CpuDevice { program, spec, states, drafts, residuals, context, rows, profile: Profile::default() })
    }

    fn accept_drafts(&mut self, slot: usize, accepted: usize) {
        let layers = self.program.layers[self.spec.layers.clone()].iter().zip(&mut self.states);
        for (layer, state) in layers.filter(|_| accepted > 0) {
            if let Some((op, state)) = layer.delta_net().zip(state.delta_net.as_mut()) {
                state.accept(&self.context.pool, op, slot, accepted);
            }
        }
    }

    /// The memory that holds `stored`, in the order of its copy.
    fn parts(&mut self, stored: Stored) -> Vec<&mut [u8]> {
        let mut parts = Vec::new();
        for LayerState { ngram, delta_net, attention } in &mut self.states {
            parts.extend(ngram.iter_mut().flat_map(|state| state.stored(stored)));
            parts.extend(delta_net.iter_mut().flat_map(|state| state.stored(stored)));
            parts.extend(attention.iter_mut().flat_map(|state| state.stored(stored)));
        }
        parts
    }
}

/// The runs and positions of a step's prefill rows.
fn prompts_of(step: &Step) -> Step {
    let runs: Vec<_> = step.runs.iter().filter(|run| run.phase == Phase::Prefill).cloned().collect();
    let rows: usize = runs.iter().map(|run| run.rows).sum();
    Step { runs, positions: step.positions[step.rows() - rows..].to_vec(), ..Step::default() }
}

impl Device for CpuDevice {
    fn run(&mut self, step: &Step) -> Result<StepOutput, DeviceError> {
        let CpuDevice { program, spec, states, .. } = self;
        let (hidden, width) = (program.hidden, program.residual_width());
        let input_width = if spec.layers.start == 0 { hidden } else { width };
        let ngram_width = match states.iter().any(|state| state.ngram.is_some()) {
            true => program.ngram_table.as_ref().map_or(0, NgramTable::width),
            false => 0,
        };
        spec.check(step, input_width, ngram_width)?;
        spec.check_next_embeddings(program, step)?;
        let pool = self.context.pool.clone();
        let _hot = pool.keep_hot();
        for run in &step.runs {
            let accepted = self.drafts.begin(run);
            self.accept_drafts(run.slot, accepted);
        }
        let CpuDevice { program, spec, states, residuals, context, rows, profile, .. } = self;
        let layers = &program.layers[spec.layers.clone()];
        context.begin_step();

        let [residual, x, y, weights] =
            rows.take([width, hidden, hidden, program.streams].map(|row| step.rows() * row));
        pool.for_each_chunk(residual, width, |row, residual| {
            let input = &step.input[row * input_width..][..input_width];
            residual.chunks_exact_mut(input_width).for_each(|stream| stream.copy_from_slice(input));
        });

        let mut routing = Vec::new();
        for (layer, state) in layers.iter().zip(states.iter_mut()) {
            context.routing.clear();
            state.run(context, profile, &layer.ops, step, [&mut *residual, &mut *x, &mut *y, &mut *weights]);
            routing.push(std::mem::take(&mut context.routing));
        }

        let uses_per_row: usize =
            layers.iter().filter_map(|layer| layer.moe()).map(|moe| moe.experts_used).sum();
        let mut output = StepOutput {
            counters: vec![Counters::default(); step.runs.len()],
            routing,
            ..StepOutput::default()
        };
        for (counters, run) in output.counters.iter_mut().zip(&step.runs) {
            counters.experts.cpu = (run.rows * uses_per_row) as u64;
        }
        if spec.layers.end == program.layers.len() {
            output.logits_results =
                profile.time("head", || head(context, &program.head, &step.logits_requests, residual));
        } else {
            output.residual = residual.to_vec();
        }
        if let (Some(draft), Some(residuals)) = (&program.draft, residuals) {
            hand_over(context, draft, &program.head.mix, residual);
            residuals.keep(step, residual);
            let prompts = prompts_of(step);
            if prompts.rows() > 0 {
                let residual = &mut residual[(step.rows() - prompts.rows()) * width..];
                context.begin_step();
                merge(context, draft, &step.next_embeddings, residual);
                let (values, streams) = (prompts.rows() * hidden, prompts.rows() * program.streams);
                let rows = [residual, &mut x[..values], &mut y[..values], &mut weights[..streams]];
                states[layers.len()].run(context, profile, draft.caching_ops(), &prompts, rows);
            }
        }
        Ok(output)
    }

    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<LogitsResult>, DeviceError> {
        let CpuDevice { program, spec, states, residuals, context, rows, profile, .. } = self;
        let draft = spec.check_draft(program, step)?;
        let residuals = residuals.as_mut().expect("a draft head is built with its residuals");
        let pool = context.pool.clone();
        let _hot = pool.keep_hot();
        context.begin_step();
        let widths = [program.residual_width(), program.hidden, program.hidden, program.streams];
        let [residual, x, y, weights] = rows.take(widths.map(|row| step.rows() * row));
        residuals.load(step, residual);
        merge(context, draft, &step.input, residual);
        let ops = if step.logits_requests.is_empty() { draft.caching_ops() } else { &draft.layer.ops };
        states[spec.layers.len()].run(context, profile, ops, step, [&mut *residual, x, y, weights]);
        let own_head = vocabulary.head(program, draft);
        let logits_results =
            profile.time("draft head", || head(context, &own_head, &step.logits_requests, residual));
        hand_over(context, draft, &draft.mix, residual);
        residuals.keep_drafted(step, residual);
        Ok(logits_results)
    }

    fn encode(&mut self, image: &Image) -> Result<Vec<f32>, DeviceError> {
        let vision_encoder = self.program.check_image(&self.spec.layers, image)?;
        let Context { pool, runner, .. } = &mut self.context;
        let _hot = pool.keep_hot();
        let encoding = Encoding { pool, multiplier: &mut runner.multiplier, vision_encoder, image };
        Ok(self.profile.time("vision encoder", || encoding.run()))
    }

    fn stored_bytes(&mut self, stored: Stored) -> usize {
        self.parts(stored).iter().map(|part| part.len()).sum()
    }

    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<(), DeviceError> {
        for (stored, copy) in copies {
            if let Stored::State { slot, tokens } = *stored {
                let accepted = self.drafts.settle(slot, tokens);
                self.accept_drafts(slot, accepted);
            }
            let mut at = 0;
            for part in self.parts(*stored) {
                copy[at..][..part.len()].copy_from_slice(part);
                at += part.len();
            }
        }
        Ok(())
    }

    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<(), DeviceError> {
        for &(stored, copy) in copies {
            if let Stored::State { slot, .. } = stored {
                self.drafts.settle(slot, 0);
            }
            let mut at = 0;
            for part in self.parts(stored) {
                part.copy_from_slice(&copy[at..][..part.len()]);
                at += part.len();
            }
        }
        Ok(())
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.profile.is_enabled = enabled;
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        let totals = std::mem::take(&mut self.profile.totals).into_iter();
        totals
            .map(|(name, (calls, seconds))| KernelTime {
                name: name.to_owned(),
                calls,
                seconds,
                weight_bytes: 0,
            })
            .collect()
    }
}
