//! A stage that runs on the CPU.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use varve_device::{
    Counters, Device, DeviceError, KernelTime, NgramTable, Op, Program, StageSpec, Step, StepOutput,
};

use crate::Pool;
use crate::arena::Arena;
use crate::ops::{AttentionState, Context, DeltaNetState, NgramState, add_block, head, mix, moe};

/// Runs a range of a program's layers on a [`Pool`], reading the weights where they lie.
///
/// A row's result does not depend on the number of threads, on the other rows of its step or on its role.
pub struct CpuDevice {
    program: Arc<Program>,
    spec: StageSpec,
    /// One for each of the stage's layers.
    states: Vec<LayerState>,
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
                Op::Mix(_) | Op::Moe(_) => false,
            };
            if is_repeated {
                return Err(DeviceError::Unsupported(format!("a layer has two {} ops", name_of(op))));
            }
        }
        Ok(state)
    }
}

fn name_of(op: &Op) -> &'static str {
    match op {
        Op::Ngram(_) => "n-gram",
        Op::Mix(_) => "mix",
        Op::DeltaNet(_) => "DeltaNet",
        Op::Attention(_) => "attention",
        Op::Moe(_) => "MoE",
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
        let states =
            layers.iter().map(|layer| LayerState::new(&layer.ops, &spec)).collect::<Result<_, _>>()?;
        let context = Context::new(&program, pool);
        Ok(CpuDevice { program, spec, states, context, rows: Arena::default(), profile: Profile::default() })
    }
}

impl Device for CpuDevice {
    fn run(&mut self, step: &Step) -> Result<StepOutput, DeviceError> {
        let CpuDevice { program, spec, states, context, rows, profile } = self;
        let (layers, hidden, width) =
            (&program.layers[spec.layers.clone()], program.hidden, program.residual_width());
        let input_width = if spec.layers.start == 0 { hidden } else { width };
        let ngram_width = match states.iter().any(|state| state.ngram.is_some()) {
            true => program.ngram_table.as_ref().map_or(0, NgramTable::width),
            false => 0,
        };
        spec.check(step, input_width, ngram_width)?;
        let pool = context.pool.clone();
        let _hot = pool.keep_hot();
        context.begin_step();

        let [residual, x, y, weights] =
            rows.take([width, hidden, hidden, program.streams].map(|row| step.rows() * row));
        pool.for_each_chunk(residual, width, |row, residual| {
            let input = &step.input[row * input_width..][..input_width];
            residual.chunks_exact_mut(input_width).for_each(|stream| stream.copy_from_slice(input));
        });

        for (layer, state) in layers.iter().zip(states) {
            for op in &layer.ops {
                profile.time(name_of(op), || {
                    const BUILT: &str = "an op's state is built with its layer";
                    match op {
                        Op::Ngram(op) => {
                            return state.ngram.as_mut().expect(BUILT).run(context, op, step, residual);
                        }
                        Op::Mix(op) => return mix(context, op, residual, x, weights),
                        Op::DeltaNet(op) => {
                            state.delta_net.as_mut().expect(BUILT).run(context, op, step, x, y)
                        }
                        Op::Attention(op) => {
                            state.attention.as_mut().expect(BUILT).run(context, op, step, x, y)
                        }
                        Op::Moe(op) => moe(context, op, x, y),
                    }
                    add_block(context, residual, weights, y);
                });
            }
        }

        let uses_per_row: usize =
            layers.iter().filter_map(|layer| layer.moe()).map(|moe| moe.experts_used).sum();
        let mut output =
            StepOutput { counters: vec![Counters::default(); step.runs.len()], ..StepOutput::default() };
        for (counters, run) in output.counters.iter_mut().zip(&step.runs) {
            counters.experts.cpu = (run.rows * uses_per_row) as u64;
        }
        if spec.layers.end == program.layers.len() {
            output.readings = profile.time("head", || head(context, &program.head, &step.readouts, residual));
        } else {
            output.residual = residual.to_vec();
        }
        Ok(output)
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.profile.is_enabled = enabled;
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        let totals = std::mem::take(&mut self.profile.totals).into_iter();
        totals.map(|(name, (calls, seconds))| KernelTime { name: name.to_owned(), calls, seconds }).collect()
    }
}
