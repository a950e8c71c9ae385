//! The scheduler's decisions, seen from devices that record their steps.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use varve_cpu::{CpuDevice, Pool};
use varve_device::{
    Device, DeviceError, DraftVocabulary, Image, KernelTime, LogitsResult, PAGE_TOKENS, Phase, StageSpec,
    Step, StepOutput, Stored,
};
use varve_model::testing::Blueprint;
use varve_plan::{Hardware, StagePlan};

use crate::devices::{OpenedDevices, VramGauge};
use crate::options::Options;
use crate::{Engine, Event, Finish, Replanner, Request, Sampling};

/// A step's runs: phase, first token, rows.
type Runs = Vec<(Phase, usize, usize)>;
/// Sees each step of a stage before it runs.
type Hook = Box<dyn FnMut(Runs) -> Result<(), DeviceError> + Send>;

struct Watched {
    device: CpuDevice,
    hook: Option<Hook>,
}

impl Device for Watched {
    fn run(&mut self, step: &Step) -> Result<StepOutput, DeviceError> {
        for run in &step.runs {
            for page in &run.pages[run.start / PAGE_TOKENS..] {
                let owners = step.runs.iter().flat_map(|run| run.pages.iter()).filter(|other| *other == page);
                assert_eq!(owners.count(), 1, "page {page} is to be written, and has another owner");
            }
        }
        if let Some(hook) = &mut self.hook {
            hook(step.runs.iter().map(|run| (run.phase, run.start, run.rows)).collect())?;
        }
        self.device.run(step)
    }

    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<LogitsResult>, DeviceError> {
        self.device.draft(step, vocabulary)
    }

    fn encode(&mut self, image: &Image) -> Result<Vec<f32>, DeviceError> {
        self.device.encode(image)
    }

    fn saved_layout(&self) -> &[varve_device::LayerLayout] {
        self.device.saved_layout()
    }

    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<(), DeviceError> {
        self.device.save(copies)
    }

    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<(), DeviceError> {
        self.device.restore(copies)
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.device.set_profiling(enabled);
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        self.device.take_profile()
    }
}

#[derive(Clone, Copy)]
struct Setup {
    stages: usize,
    /// One for each stage if `None`.
    groups: Option<usize>,
    sequences: usize,
    pages: usize,
    prefill_rows: usize,
}

const LAYERS: usize = 3;
const MAX_CONTEXT: usize = 3 * PAGE_TOKENS;
const ROOMY: Setup = Setup { stages: 1, groups: None, sequences: 4, pages: 64, prefill_rows: 40 };

impl Setup {
    fn hooked(self, hook: Hook) -> Engine {
        self.with_hooks(vec![hook])
    }

    /// With a hook for each of the first stages.
    fn with_hooks(self, hooks: Vec<Hook>) -> Engine {
        let Setup { stages, groups, sequences, pages, prefill_rows } = self;
        let model = Blueprint { layers: LAYERS, ..Blueprint::qwen4exp() }.model();
        let hardware = Hardware::typical(1, u64::MAX);
        let machine = crate::Machine::open(&Options::default()).unwrap();
        let mut plan =
            varve_plan::plan(&model.program, machine.backends(), &hardware, &Default::default()).unwrap();
        let stage = |index: usize| {
            let layers = LAYERS * index / stages..LAYERS * (index + 1) / stages;
            let spec =
                StageSpec { layers, sequences, pages, prefill_rows, max_context: MAX_CONTEXT, window: 1 };
            StagePlan { spec, gpu: None }
        };
        plan.stages = (0..stages).map(stage).collect();
        plan.batch_groups = groups.unwrap_or(stages);
        let pool = Arc::new(Pool::new(1).unwrap());
        let mut hooks = hooks.into_iter();
        let device = |stage: &StagePlan| -> Box<dyn Device> {
            let device = CpuDevice::new(model.program.clone(), stage.spec.clone(), pool.clone()).unwrap();
            Box::new(Watched { device, hook: hooks.next() })
        };
        let devices = plan.stages.iter().map(device).collect();
        let log = crate::routing::RoutingLog::open(&model, &Options::default()).unwrap();
        let replanner = Replanner::new(&model.program, &machine.gpu, hardware, Default::default());
        let opened = OpenedDevices { plan, devices, vram: VramGauge::default(), replanner };
        Engine::with_devices(&machine, model, &Options::default(), log, opened).unwrap()
    }

    fn recorded(self) -> (Engine, Arc<Mutex<Vec<Runs>>>) {
        let steps = Arc::new(Mutex::new(Vec::new()));
        let record = Arc::clone(&steps);
        let engine = self.hooked(Box::new(move |runs| {
            record.lock().unwrap().push(runs);
            Ok(())
        }));
        (engine, steps)
    }

    fn start(self) -> Engine {
        self.hooked(Box::new(|_| Ok(())))
    }
}

#[test]
fn requests_that_come_during_a_step_count_as_waiting_at_once() {
    let (began, has_begun) = std::sync::mpsc::channel();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let engine = Setup { sequences: 1, ..ROOMY }.hooked(Box::new(move |_| {
        let _ = (began.send(()), released.recv());
        Ok(())
    }));
    let first = engine.generate(request(5, 1)).unwrap();
    has_begun.recv().unwrap();
    let others = [6, 7, 8].map(|tokens| engine.generate(request(tokens, 1)).unwrap());
    let during = engine.status();
    drop(release);
    assert_eq!((during.queued, during.lacks_pages), (3, false));
    others.into_iter().chain([first]).for_each(|response| drop(response.wait().unwrap()));
    assert_eq!(engine.status().queued, 0);
}

/// Prompts of different lengths differ from their first token on.
fn request(prompt_tokens: u32, max_tokens: usize) -> Request {
    let prompt = (0..prompt_tokens).map(|index| (prompt_tokens + index * index) % 256).collect();
    let sampling = Sampling { temperature: 1.0, top_k: 20, seed: Some(3), ..Sampling::GREEDY };
    Request { sampling, ..Request::new(prompt, max_tokens) }
}

fn answers(engine: &Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Vec<u32>> {
    let responses = engine.generate_all(requests).unwrap();
    responses.into_iter().map(|response| response.wait().unwrap().0).collect()
}

#[test]
fn prompts_share_equal_chunks_and_ride_beside_decode_rows() {
    use Phase::{Decode, Prefill};
    let (engine, steps) = ROOMY.recorded();
    answers(&engine, [request(10, 3), request(74, 2)]);
    let expected = [
        vec![(Prefill, 0, 10), (Prefill, 0, 18)],
        vec![(Decode, 10, 1), (Prefill, 18, 28)],
        vec![(Decode, 11, 1), (Prefill, 46, 28)],
        vec![(Decode, 74, 1)],
    ];
    assert_eq!(*steps.lock().unwrap(), expected);
}

#[test]
fn stages_slots_and_scarce_pages_change_no_answer() {
    let requests = || [request(70, 9), request(3, 70), request(130, 5), request(1, 1), request(45, 12)];
    let expected = answers(&Setup { sequences: 1, ..ROOMY }.start(), requests());
    let setups = [
        ROOMY,
        Setup { stages: 2, ..ROOMY },
        Setup { stages: 3, pages: 4, ..ROOMY },
        Setup { pages: 3, ..ROOMY },
    ];
    for setup in setups {
        let engine = setup.start();
        assert_eq!(answers(&engine, requests()), expected);
        // Takes every page of the smallest pool, so none may have leaked.
        let (_, summary) = engine.generate(request(190, 9)).unwrap().wait().unwrap();
        assert_eq!((summary.finish, summary.generated_tokens), (Finish::ContextFull, 3));
        assert_eq!(summary.stats.stages.len(), setup.stages);
    }
}

proptest! {
    #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// `Watched` checks the owners in every step.
    #[test]
    fn no_page_is_lost_or_owned_twice(
        (stages, pages) in (1..3usize, 3..8usize),
        crowd in prop::collection::vec((1..140u32, 1..40usize, prop::bool::weighted(0.2)), 6),
    ) {
        let engine = Setup { stages, pages, ..ROOMY }.start();
        // The prompts share their start, and so their pages.
        let asked = |&(prompt, tokens, _): &(u32, usize, bool)| Request {
            checkpoints: vec![prompt as usize / 2],
            ..Request::new((0..prompt).collect(), tokens)
        };
        for (&(.., hangs_up), response) in crowd.iter().zip(engine.generate_all(crowd.iter().map(asked))?) {
            if hangs_up {
                response.canceller().cancel();
            }
            response.wait()?;
        }
        let (_, summary) = engine.generate(request(190, 9))?.wait()?;
        prop_assert_eq!((summary.finish, engine.status().pages_in_use), (Finish::ContextFull, 0));
    }
}

#[test]
fn a_short_prompt_overtakes_a_long_one_and_answers_get_steps_of_their_own() {
    use Phase::{Decode, Prefill};
    let (engine, steps) = Setup { prefill_rows: 64, ..ROOMY }.recorded();
    answers(&engine, [request(128, 1), request(5, 6)]);
    let expected = [
        vec![(Prefill, 0, 5)],
        vec![(Decode, 5, 1), (Prefill, 0, 64)],
        vec![(Decode, 6, 1)],
        vec![(Decode, 7, 1)],
        vec![(Decode, 8, 1), (Prefill, 64, 64)],
        vec![(Decode, 9, 1)],
    ];
    assert_eq!(*steps.lock().unwrap(), expected);
}

#[test]
fn the_oldest_prompt_is_prefilled_however_many_shorter_ones_follow() {
    // Behind long ones, behind short ones, and short itself. Each slot that comes free is filled from the queue.
    // It leads every fourth chunk until it is the shortest; short prompts also have every other step to themselves.
    for (oldest, others, sequences, last_step) in [(117, 39, 4, 9), (75, 5, 24, 16), (5, 4, 24, 4)] {
        let (engine, steps) = Setup { sequences, ..ROOMY }.recorded();
        let sizes = [oldest].into_iter().chain(vec![others; 800 / others as usize]);
        answers(&engine, sizes.map(|tokens| Request { cache: false, ..request(tokens, 0) }));
        let ends_it = |&(_, start, rows): &(Phase, usize, usize)| start + rows == oldest as usize;
        let steps = steps.lock().unwrap();
        assert_eq!(steps.iter().position(|runs| runs.iter().any(ends_it)), Some(last_step - 1), "{steps:?}");
        assert!(steps.len() > last_step + 2, "others were still waiting");
    }
}

#[test]
fn short_requests_pass_one_that_waits_for_pages_and_leave_it_room() {
    use Phase::{Decode, Prefill};
    let (engine, steps) = Setup { pages: 4, ..ROOMY }.recorded();
    // Two pages, three, and then one each. Some short one is always running.
    let short = (0..12).map(|index| Request { cache: false, ..request(4, 6 + index % 3) });
    answers(&engine, [request(70, 20), request(190, 1)].into_iter().chain(short));
    let steps = steps.lock().unwrap();
    let step_with = |phase, end| {
        steps.iter().position(|runs| runs.iter().any(|run| (run.0, run.1 + run.2) == (phase, end))).unwrap()
    };
    assert_eq!(step_with(Prefill, 4), 0);
    let is_long = |run: &(Phase, usize, usize)| run.0 == Prefill && run.2 > 4;
    let after_the_first = &steps[step_with(Decode, 89) + 1..];
    // A short prompt may have one step to itself.
    assert!(after_the_first[..2].iter().flatten().any(is_long), "{steps:?}");
}

#[test]
fn one_that_has_passed_and_grown_makes_way_when_the_older_ones_have_ended() {
    let requests = || [request(70, 55), request(190, 1), request(50, 140)];
    let (engine, steps) = Setup { pages: 4, ..ROOMY }.recorded();
    assert_eq!(answers(&engine, requests()), answers(&ROOMY.start(), requests()));
    let steps = steps.lock().unwrap();
    let step_with = |phase, end| {
        steps.iter().position(|runs| runs.iter().any(|run| (run.0, run.1 + run.2) == (phase, end))).unwrap()
    };
    assert!(step_with(Phase::Decode, 65) < step_with(Phase::Prefill, 190), "the third has passed and grown");
    assert!(step_with(Phase::Prefill, 190) < step_with(Phase::Decode, 150), "{steps:?}");
}

#[test]
fn a_short_request_passes_a_preempted_one() {
    use Phase::{Decode, Prefill};
    let (engine, steps) = Setup { pages: 4, sequences: 2, ..ROOMY }.recorded();
    // The first two fill the slots and the pages. The second is preempted when the first needs a third page.
    let requests = || [request(120, 70), request(100, 80), request(3, 1)];
    assert_eq!(answers(&engine, requests()), answers(&ROOMY.start(), requests()));
    let steps = steps.lock().unwrap();
    let step_with = |phase, end| {
        steps.iter().position(|runs| runs.iter().any(|run| (run.0, run.1 + run.2) == (phase, end))).unwrap()
    };
    assert_eq!(step_with(Prefill, 3), step_with(Decode, 129), "{steps:?}");
}

#[test]
fn equal_prompts_are_prefilled_in_their_order() {
    let (engine, steps) = Setup { sequences: 8, ..ROOMY }.recorded();
    answers(&engine, (0..8).map(|_| Request { cache: false, ..request(30, 0) }));
    let row_ranges =
        |runs: &Runs| runs.iter().map(|&(_, start, rows)| start..start + rows).collect::<Vec<_>>();
    let three_steps = [[0..30, 0..10], [10..30, 0..20], [20..30, 0..30]];
    let steps: Vec<_> = steps.lock().unwrap().iter().map(row_ranges).collect();
    assert_eq!(steps, [three_steps.clone(), three_steps].concat());
}

#[test]
fn answers_that_outgrow_the_pool_make_way_for_older_ones() {
    let requests = || [request(10, 130), request(20, 130), request(30, 130)];
    let expected = answers(&ROOMY.start(), requests());
    for stages in [1, 2] {
        let (engine, steps) = Setup { stages, pages: 4, ..ROOMY }.recorded();
        assert_eq!(answers(&engine, requests()), expected);
        let steps = steps.lock().unwrap();
        let rows: usize = steps.iter().flatten().map(|&(.., rows)| rows).sum();
        assert_eq!(rows, 60 + 3 * 129, "nothing is read twice");
        assert!(
            steps.iter().flatten().take(9).any(|&run| run == (Phase::Decode, 30, 1)),
            "all start at once"
        );
        let status = engine.status();
        assert_eq!((status.pages_in_use, status.queued, status.slots), (0, 0, vec![None; 4]));
    }
}

#[test]
fn two_stages_decode_two_groups() {
    let (engine, steps) = Setup { stages: 2, ..ROOMY }.recorded();
    answers(&engine, [request(2, 6), request(3, 6), request(4, 6), request(5, 6)]);
    let sizes: Vec<usize> = steps.lock().unwrap().iter().map(Vec::len).collect();
    assert_eq!(sizes[..9], [4, 2, 2, 2, 2, 2, 2, 2, 2]);
}

#[test]
fn the_number_of_groups_is_honoured_whatever_the_stages() {
    for (stages, groups, size) in [(3, 1, 6), (3, 2, 3), (1, 3, 2)] {
        let (engine, steps) =
            Setup { stages, groups: Some(groups), sequences: 6, prefill_rows: 64, ..ROOMY }.recorded();
        answers(&engine, (2..8).map(|tokens| request(tokens, 4)));
        let sizes: Vec<usize> = steps.lock().unwrap().iter().map(Vec::len).collect();
        assert_eq!(sizes[1..=2 * groups], vec![size; 2 * groups]);
    }
}

/// Holds each stage inside a step until all stages are inside one, and returns those steps. Stages that took turns
/// would never get there; the time-out only keeps that from hanging the test.
fn steps_that_meet(setup: Setup, skipped: usize, requests: Vec<Request>) -> Vec<Runs> {
    let meeting = Arc::new((Mutex::new(vec![Runs::new(); setup.stages]), Condvar::new()));
    let hook = |stage: usize| -> Hook {
        // In a full pipeline each stage is one step ahead of the next.
        let meeting = Arc::clone(&meeting);
        let mut countdown = (0..skipped + setup.stages - stage).rev();
        Box::new(move |runs| {
            if countdown.next() != Some(0) {
                return Ok(());
            }
            let mut inside = meeting.0.lock().unwrap();
            inside[stage] = runs;
            meeting.1.notify_all();
            let is_incomplete = |inside: &mut Vec<Runs>| inside.iter().any(Vec::is_empty);
            let (_inside, wait) =
                meeting.1.wait_timeout_while(inside, Duration::from_secs(60), is_incomplete).unwrap();
            if wait.timed_out() {
                Err(DeviceError::Failed("the stages do not overlap".to_owned()))
            } else {
                Ok(())
            }
        })
    };
    answers(&setup.with_hooks((0..setup.stages).map(hook).collect()), requests);
    meeting.0.lock().unwrap().clone()
}

#[test]
fn three_stages_work_on_three_chunks_of_a_prompt_at_once() {
    let met = steps_that_meet(Setup { stages: 3, ..ROOMY }, 1, vec![request(160, 1)]);
    assert_eq!(met, [120, 80, 40].map(|start| vec![(Phase::Prefill, start, 40)]));
}

#[test]
fn three_stages_work_on_three_groups_of_clients_at_once() {
    let met =
        steps_that_meet(Setup { stages: 3, ..ROOMY }, 1, vec![request(2, 4), request(3, 4), request(4, 4)]);
    assert_eq!(met, [4, 3, 2].map(|start| vec![(Phase::Decode, start, 1)]));
}

#[test]
fn more_sequences_than_a_step_holds_take_turns() {
    let (engine, steps) = Setup { sequences: 40, ..ROOMY }.recorded();
    answers(&engine, (0..40).map(|_| request(1, 9)));
    let sizes: Vec<usize> = steps.lock().unwrap().iter().map(Vec::len).collect();
    assert_eq!(sizes[1..], [32; 10]);
}

#[test]
fn cancelling_frees_the_slot_and_the_place_in_the_queue() {
    let (permit, permits) = std::sync::mpsc::channel::<()>();
    let engine = Setup { sequences: 1, ..ROOMY }.hooked(Box::new(move |_| {
        permits.recv().ok();
        Ok(())
    }));
    let mut responses =
        engine.generate_all([request(100, 50), request(5, 50), request(6, 50), request(7, 2)]).unwrap();
    assert_eq!(responses[0].next().unwrap().unwrap(), Event::Prompt { done: 0, total: 100 });
    drop(responses.remove(2));
    responses[..2].iter().for_each(|response| response.canceller().cancel());
    drop(permit);
    let summaries: Vec<_> = responses.into_iter().map(|response| response.wait().unwrap().1).collect();
    let uses_per_row = (LAYERS * Blueprint::qwen4exp().experts_used) as u64;
    let outcomes: Vec<_> = summaries
        .iter()
        .map(|summary| (summary.finish, summary.stats.total.experts.total() / uses_per_row))
        .collect();
    assert_eq!(outcomes, [(Finish::Cancelled, 34), (Finish::Cancelled, 0), (Finish::Length, 8)]);
}

#[test]
fn a_failed_step_ends_its_requests_and_leaves_no_state() {
    for stages in [1, 2] {
        let mut steps = 0;
        let engine = Setup { stages, ..ROOMY }.hooked(Box::new(move |_| {
            steps += 1;
            if steps == 2 { Err(DeviceError::Failed("the GPU fell out".to_owned())) } else { Ok(()) }
        }));
        let error = engine.generate(request(150, 4)).unwrap().wait().unwrap_err();
        assert_eq!(error.to_string(), "the GPU fell out");
        let (tokens, summary) = engine.generate(request(150, 4)).unwrap().wait().unwrap();
        assert_eq!((vec![tokens], summary.reused_tokens), (answers(&ROOMY.start(), [request(150, 4)]), 0));
    }
}

#[test]
fn a_panic_in_a_stage_costs_only_the_requests_that_run() {
    for stages in [1, 3] {
        let setup = Setup { stages, sequences: 1, ..ROOMY };
        let mut steps = 0;
        let engine = setup.hooked(Box::new(move |_| {
            steps += 1;
            assert!(steps != 2, "a broken kernel");
            Ok(())
        }));
        let mut outcomes =
            engine.generate_all([request(5, 4), request(6, 4)]).unwrap().into_iter().map(|it| it.wait());
        let error = outcomes.next().unwrap().unwrap_err();
        assert!(error.to_string().contains("a broken kernel") && !error.is_fatal(), "{error}");
        assert_eq!([outcomes.next().unwrap().unwrap().0], *answers(&setup.start(), [request(6, 4)]));
    }
}

#[test]
fn a_lost_device_is_named_to_running_waiting_and_later_requests() {
    let engine = Setup { sequences: 1, ..ROOMY }.hooked(Box::new(|_| Err(DeviceError::Lost("gone".into()))));
    for _ in 0..2 {
        for response in engine.generate_all([request(5, 4), request(6, 4)]).unwrap() {
            assert!(response.wait().unwrap_err().is_lost_device());
        }
    }
}
