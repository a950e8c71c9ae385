//! Every cut over two, three and four unequal cards gives the bits of one stage, with every other feature on.

use std::env;
use std::process::Command;
use std::sync::Arc;

use varve_cuda::Footprint;
use varve_device::{Program, StageSpec};
use varve_engine::{Engine, Event, Feed, Gpus, LogitsRequest, Options, RamBudget, Request, Response, Stats};
use varve_model::testing::Blueprint;

use crate::harness::{Backend, some_tokens, succeeds};

const LAYERS: usize = 4;
/// A layer's experts take 6 MiB, so each MiB changes a card's slots.
const EXPERTS: usize = 512;
const CARDS_MIB: &str = "1024,1027,1025,1026";
const PROMPT_ROWS: usize = 24;

/// What clients see of their requests, with the counters and the reused tokens of all.
#[derive(Default)]
struct Seen {
    events: Vec<Event>,
    stats: Stats,
    reused_tokens: usize,
}

impl Seen {
    fn take(&mut self, responses: impl IntoIterator<Item = Response>) {
        for event in responses.into_iter().flatten() {
            match event.unwrap() {
                Event::Finished(summary) => {
                    self.stats += &summary.stats;
                    self.reused_tokens += summary.reused_tokens;
                }
                Event::Prompt { .. } => {}
                event => self.events.push(event),
            }
        }
    }
}

/// Two clients beside a request for logits, and then beside another, going on from a checkpoint.
fn converse(engine: &Engine) -> Seen {
    let mut seen = Seen::default();
    for (feed, ending) in [(Feed::Prompt, 5), (Feed::Generated(4), 6)] {
        let request = |seed| Request {
            logprobs: Some(4),
            checkpoints: vec![36],
            ..Request::new([some_tokens(36, seed), some_tokens(4, ending)].concat(), 3)
        };
        let scored = LogitsRequest {
            tokens: some_tokens(12, 9),
            feed,
            first_row: 0,
            with_drafts: false,
            pictures: Vec::new(),
        };
        let logits = engine.logits(scored).unwrap();
        seen.take(engine.generate_all([1, 2].map(request)).unwrap().into_iter().chain([logits]));
    }
    seen
}

fn start(choose: impl FnOnce(&mut Options)) -> Engine {
    Backend::CARD.engine(
        Blueprint { layers: LAYERS, experts: EXPERTS, ..Blueprint::qwen4exp() }.model(),
        |options| {
            (options.batch, options.max_context, options.window) = (Some(3), Some(64), Some(4));
            choose(options);
        },
    )
}

/// The reserve that leaves the smallest card just what the neediest stage cannot do without.
fn tight_reserve_mib(program: &Arc<Program>, spec: &StageSpec, cuts: &[usize]) -> u64 {
    let least = |pair: &[usize]| {
        let spec = StageSpec { layers: pair[0]..pair[1], prompt_rows: PROMPT_ROWS, ..spec.clone() };
        let stage = Footprint::of(program, &spec).unwrap();
        stage.fixed_bytes() + stage.driver_bytes() + stage.loan().bytes(true)
    };
    let most = [&[0], cuts, &[LAYERS]].concat().windows(2).map(least).max().unwrap();
    // One more is for the page tables of pinned RAM.
    1024 - most.div_ceil(1 << 20) - 1
}

/// A real card takes all the stages.
#[test]
#[ignore = "needs a card or tools/cuda-sim/run"]
fn every_cut_over_unequal_cards_gives_the_bits_of_one_stage() {
    let simulated = env::var("CUDA_SIM_VRAM_MIB").ok();
    if simulated.as_ref().is_some_and(|sizes| sizes != CARDS_MIB) {
        // The simulator reads its cards once in a process.
        let mut again = Command::new(env::current_exe().unwrap());
        again
            .args(["--ignored", "splits::every_cut"])
            .env("CUDA_SIM_CARDS", "4")
            .env("CUDA_SIM_VRAM_MIB", CARDS_MIB);
        return assert!(succeeds(&mut again).contains("1 passed"));
    }
    let whole = start(|_| {});
    let expected = converse(&whole);
    // Its memory goes back to the card before the splits are planned.
    let (spec, program) = (whole.spec().clone(), Arc::clone(&whole.model().program));
    drop(whole);
    assert_eq!(expected.reused_tokens, 2 * 36);
    for mask in 1..1 << (LAYERS - 1) {
        let cuts: Vec<usize> = (1..LAYERS).filter(|layer| mask >> (layer - 1) & 1 == 1).collect();
        let engine = start(|options| {
            let card = |stage: usize| if simulated.is_some() { (stage + mask) % 4 } else { 0 };
            (options.gpus, options.layer_split) =
                (Gpus::List((0..=cuts.len()).map(card).collect()), cuts.clone());
            match simulated {
                Some(_) => options.vram_reserve_mib = Some(tight_reserve_mib(&program, &spec, &cuts)),
                None => options.expert_cache = Some(EXPERTS / 2),
            }
            (options.kv_resident, options.ram_budget, options.prefill) =
                (Some(32), RamBudget::Gib(0.002), Some(PROMPT_ROWS));
            (options.pcie_frac, options.batch_groups) = (Some(0.5), Some(1 + mask % 3));
        });
        let seen = converse(&engine);
        assert!(seen.events == expected.events, "cuts at {cuts:?}");
        let (total, stages) = (seen.stats.total, seen.stats.stages.len());
        assert_eq!((stages, seen.reused_tokens), (cuts.len() + 1, expected.reused_tokens));
        let counts = [
            total.experts.vram,
            total.experts.pcie,
            total.experts.cpu,
            total.experts.file,
            total.kv.ram_bytes,
        ];
        assert!(!counts.contains(&0), "cuts at {cuts:?} leave a tier unused: {total:?}");
    }
}
