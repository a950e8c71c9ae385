//! Drafts change how many rows a step has, and never a token.

use std::fs;

use tempfile::TempDir;
use varve_engine::{Constraint, Engine, Event, Finish, Options, Request, Sampling, Script, Summary};
use varve_model::testing::Blueprint;

use crate::generation::{Alternating, sampled};
use crate::harness::{Backend, Logits, fails, some_tokens, succeeds};

on_every_backend!(
    every_accept_length_gives_the_tokens_of_no_drafts,
    a_constraint_can_replace_a_stop_token_among_drafts,
    state_after_rejected_drafts_can_be_swapped_out_and_continued,
    lookup_drafts_a_text_that_repeats,
    the_draft_head_is_accepted_and_changes_no_token,
    a_head_that_was_idle_drafts_as_if_it_had_not_been,
    a_prompt_fills_the_draft_head_s_cache_as_its_own_passes_do,
    only_common_tokens_are_drafted_while_the_text_keeps_to_them,
    bench_reports_the_time_of_a_window,
    a_separate_file_gives_the_same_draft_head,
);

const WINDOW: usize = 4;

fn start(
    backend: Backend,
    blueprint: &Blueprint,
    window: usize,
    choose: impl FnOnce(&mut Options),
) -> Engine {
    backend.engine(blueprint.model(), |options| {
        options.plan.window = Some(window);
        options.plan.max_context = Some(128);
        options.plan.prefill = Some(32);
        choose(options);
    })
}

fn with_head() -> Blueprint {
    Blueprint { draft_head: true, ..Blueprint::qwen4exp() }
}

/// Each request's token events, with their log-probabilities if it asks, and its summary.
fn run(engine: &Engine, requests: impl IntoIterator<Item = Request>) -> Vec<(Vec<Event>, Summary)> {
    let finish = |response: varve_engine::Response| {
        let mut events: Vec<_> = response.map(Result::unwrap).collect();
        let Some(Event::Finished(summary)) = events.pop() else { panic!("the answer has no end") };
        events.retain(|event| matches!(event, Event::Token { .. }));
        (events, summary)
    };
    engine.generate_all(requests).unwrap().into_iter().map(finish).collect()
}

fn tokens(events: &[Event]) -> Vec<u32> {
    events
        .iter()
        .filter_map(|event| if let Event::Token { token, .. } = event { Some(*token) } else { None })
        .collect()
}

/// Drafts of which the steps accept none, one, two and all in turn. Also the number that is accepted.
fn script(answer: &[u32]) -> (Script, u64) {
    let mut script = Script { window: WINDOW, answer: answer.to_vec() };
    let mut next = 1;
    let mut steps = 0;
    while next < answer.len() {
        let accepted = steps % WINDOW;
        if let Some(wrong) = script.answer.get_mut(next + accepted).filter(|_| accepted < WINDOW - 1) {
            *wrong ^= 1;
        }
        next = next + accepted + 1;
        steps += 1;
    }
    (script, (answer.len() - 1 - steps) as u64)
}

/// One of eight kinds of request. Their prompts end at every place in an indexer block, and near a page's end.
fn varied(kind: usize) -> Request {
    let mut request =
        sampled(some_tokens([9, 58, 6, 19, 4, 13, 11, 2][kind], kind as u32), 21 + kind % 4, kind as u64);
    let sampling = &mut request.sampling;
    match kind {
        0 => *sampling = Sampling::GREEDY,
        1 => request.logprobs = Some(2),
        2 => (sampling.repeat_penalty, sampling.repeat_window, sampling.frequency_penalty) = (3.0, 2, 2.0),
        3 => (sampling.temperature, sampling.presence_penalty) = (0.0, 5.0),
        4 | 5 => request.constraint = Some(Box::new(Alternating { accepted: 0, panics_at: usize::MAX })),
        _ => {}
    }
    if kind % 2 == 1 {
        request.sampling.top_k = 0;
    }
    request
}

fn every_accept_length_gives_the_tokens_of_no_drafts(backend: Backend) {
    for blueprint in [
        Blueprint::qwen4exp(),
        Blueprint::granitemoe(),
        Blueprint { layers: 2, ..Blueprint::gpt_oss() },
        Blueprint { layers: 2, ..Blueprint::inkling2_loop() },
    ] {
        let expected = run(&start(backend, &blueprint, 1, |_| {}), (0..8).map(varied));
        let stop = tokens(&expected[7].0)[9];
        let drafted = |kind: usize| {
            let stop_tokens = if kind == 7 { vec![stop] } else { Vec::new() };
            Request { script: Some(script(&tokens(&expected[kind].0)).0), stop_tokens, ..varied(kind) }
        };
        let alone = start(backend, &blueprint, WINDOW, |_| {});
        let split = start(backend.split(), &blueprint, WINDOW, |options| {
            options.plan.batch = Some(8);
            options.plan.layer_split = vec![1];
        });
        for engine in [alone, split] {
            let mut got = run(&engine, (0..8).map(drafted));
            let (stopped, summary) = got.pop().unwrap();
            assert_eq!((&stopped[..], summary.finish), (&expected[7].0[..stopped.len()], Finish::Stop(stop)));
            for (kind, ((events, summary), (expected, _))) in got.iter().zip(&expected).enumerate() {
                assert_eq!(events, expected, "kind {kind}");
                // A mask that sets in within a window costs the rest of that window.
                if kind != 4 {
                    assert_eq!(
                        summary.stats.total.drafts.accepted,
                        script(&tokens(expected)).1,
                        "kind {kind}"
                    );
                }
            }
        }
    }
}

/// Has the next token chosen in place of every stop token.
struct Unstoppable;

impl Constraint for Unstoppable {
    fn mask(&mut self) -> Result<Option<&[u32]>, String> {
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        Ok(())
    }

    fn replace_stop(&mut self, stop_token: u32) -> Option<u32> {
        Some(stop_token ^ 1)
    }
}

fn a_constraint_can_replace_a_stop_token_among_drafts(backend: Backend) {
    let engine = start(backend, &Blueprint::qwen4exp(), WINDOW, |_| {});
    let answer =
        |request: Request| engine.generate(Request { cache: false, ..request }).unwrap().wait().unwrap().0;
    let plain = answer(varied(6));
    let at = plain.iter().position(|&token| token == plain[6]).unwrap();
    let replaced = |window: usize| Request {
        stop_tokens: vec![plain[at]],
        constraint: Some(Box::new(Unstoppable)),
        script: Some(Script { window, answer: plain.clone() }),
        ..varied(6)
    };
    let expected = answer(replaced(1));
    assert_eq!((&expected[..at], expected[at], expected.len()), (&plain[..at], plain[at] ^ 1, plain.len()));
    assert_eq!(answer(replaced(WINDOW)), expected);
}

fn state_after_rejected_drafts_can_be_swapped_out_and_continued(backend: Backend) {
    let blueprint = Blueprint::qwen4exp();
    let plain = start(backend, &blueprint, 1, |_| {});
    let drafting = start(backend, &blueprint, WINDOW, |_| {});
    for length in 2..=5 {
        let first = |max_tokens| Request { cache: false, ..sampled(some_tokens(12, length), max_tokens, 1) };
        let answer = tokens(&run(&plain, [first(9)])[0].0);
        let (answer, stop) = (&answer[..], answer[length as usize - 1]);
        let follow_up = |engine: &Engine, script: Option<Script>| {
            // The stop token falls inside the first window, all of whose drafts are right.
            run(engine, [Request { script, stop_tokens: vec![stop], cache: true, ..first(9) }]);
            if length % 2 == 0 {
                run(engine, [sampled(some_tokens(100, 99), 1, 1)]);
            }
            let prompt = [&some_tokens(12, length)[..], &answer[..length as usize], &[1, 2, 3]].concat();
            let (events, summary) =
                run(engine, [Request { logprobs: Some(2), ..sampled(prompt, 2, 1) }]).remove(0);
            assert_eq!(summary.reused_tokens, 11 + length as usize);
            events
        };
        let script = Script { window: WINDOW, answer: answer.to_vec() };
        assert_eq!(follow_up(&drafting, Some(script)), follow_up(&plain, None));
    }
}

fn lookup_drafts_a_text_that_repeats(backend: Backend) {
    let blueprint = Blueprint::granitemoe();
    let passage = some_tokens(50, 0);
    let request =
        || Request { forced: passage.clone(), logprobs: Some(1), ..sampled(passage.clone(), 50, 1) };
    let (expected, _) = run(&start(backend, &blueprint, 1, |_| {}), [request()]).remove(0);
    let (events, summary) = run(&start(backend, &blueprint, 8, |_| {}), [request()]).remove(0);
    assert_eq!(events, expected);
    assert!(summary.stats.total.drafts.accepted > 0);
}

fn the_draft_head_is_accepted_and_changes_no_token(backend: Backend) {
    let expected = run(&start(backend, &with_head(), 1, |_| {}), (0..8).map(varied));
    let fixed =
        |kind| Request { script: Some(Script { window: WINDOW, answer: Vec::new() }), ..varied(kind) };
    let alone = start(backend, &with_head(), WINDOW, |_| {});
    let split = start(backend.split(), &with_head(), WINDOW, |options| {
        options.plan.batch = Some(8);
        options.plan.layer_split = vec![1];
        options.plan.kv_tokens = Some(5 * 64);
        options.plan.expert_cache = Some(5);
        options.plan.pcie_frac = Some(0.5);
    });
    let greedy_counts = |engine: &Engine| {
        // The controller drafts until it has timed a step, so the automatic ones go first.
        let automatic = run(engine, (0..8).map(varied));
        let fixed = run(engine, (0..8).map(fixed));
        for got in [&fixed, &automatic] {
            assert!(got.iter().zip(&expected).all(|(got, expected)| got.0 == expected.0));
        }
        assert!(automatic.iter().any(|(_, summary)| summary.stats.total.drafts.proposed > 0));
        fixed[0].1.stats.total.drafts
    };
    let counts = greedy_counts(&alone);
    assert!(counts.accepted >= 8 && counts.accepted < counts.proposed, "{counts:?}");
    assert_eq!(greedy_counts(&split), counts);

    let wary = start(backend, &with_head(), WINDOW, |options| options.spec_min_p = Some(1.0));
    assert_eq!(run(&wary, [sampled(some_tokens(3, 0), 12, 1)])[0].1.stats.total.drafts.proposed, 0);
}

fn a_head_that_was_idle_drafts_as_if_it_had_not_been(backend: Backend) {
    let prompt = some_tokens(10, 0);
    let fixed = |window, prompt, max_tokens| Request {
        script: Some(Script { window, answer: Vec::new() }),
        ..Request::new(prompt, max_tokens)
    };
    let [after_idling, after_drafting] = [1, WINDOW].map(|window| {
        let engine = start(backend, &with_head(), WINDOW, |_| {});
        let first = tokens(&run(&engine, [fixed(window, prompt.clone(), 23)])[0].0);
        run(&engine, [fixed(WINDOW, [&prompt[..], &first].concat(), 30)])[0].1.stats.total.drafts
    });
    assert_eq!(after_idling, after_drafting);
    assert!(after_idling.accepted > 0);
}

fn only_common_tokens_are_drafted_while_the_text_keeps_to_them(backend: Backend) {
    const COMMON: u32 = varve_device::DraftVocabulary::COMMON_TOKENS as u32;
    let blueprint = Blueprint {
        vocabulary: COMMON as usize * 3 / 2,
        attention_interval: 1,
        hidden: 32,
        layers: 1,
        ngram_layer: None,
        ..with_head()
    };
    let engine = start(backend, &blueprint, 2, |_| {});
    let mut kinds = [0; 2];
    for first in 0..12 {
        let script = Some(Script { window: 2, answer: Vec::new() });
        let (events, summary) = run(&engine, [Request { script, ..Request::new(vec![first], 3) }]).remove(0);
        let is_common = tokens(&events)[1] < COMMON;
        assert!(is_common || summary.stats.total.drafts.accepted == 0);
        kinds[usize::from(is_common)] += if is_common { summary.stats.total.drafts.accepted } else { 1 };
    }
    assert!(kinds.iter().all(|&count| count > 0), "{kinds:?}");
}

fn bench_reports_the_time_of_a_window(backend: Backend) {
    let folder = TempDir::new().unwrap();
    let mut command = backend.command("bench", &with_head().file().write(folder.path()));
    let lines = succeeds(command.args(["--prompt", "9", "--generate", "6", "--window", "1,3", "--json"]));
    let drafts = lines.lines().map(|line| {
        let report: serde_json::Value = serde_json::from_str(line).unwrap();
        assert!(report["window_ms"].as_f64().unwrap() > 0.0);
        ["proposed", "accepted"].map(|count| report["stats"]["drafts"][count].as_u64().unwrap())
    });
    assert_eq!(drafts.collect::<Vec<_>>(), [[0, 0], [9, 0]]);
}

fn draft_logits(backend: Backend, model: &std::path::Path, arguments: &[&str]) -> Logits {
    backend.draft_logits(model, &some_tokens(70, 0), arguments)
}

fn a_prompt_fills_the_draft_head_s_cache_as_its_own_passes_do(backend: Backend) {
    let folder = TempDir::new().unwrap();
    // With every block in view, rounding cannot change which ones a row sees.
    let model = Blueprint { indexer_budget: 128, ..with_head() }.file().write(folder.path());
    let mut all = draft_logits(backend, &model, &[]);
    let last = draft_logits(backend, &model, &["--last", "6", "--prefill", "30"]);
    all.rows.drain(..64);
    assert_eq!(crate::oracle::compare(&all, &last, 0.01, 0.2), Ok(()));
}

fn a_separate_file_gives_the_same_draft_head(backend: Backend) {
    let folders = [(); 3].map(|()| TempDir::new().unwrap());
    let whole = with_head().file();
    let part = |is_head: bool, folder: &TempDir| {
        let mut file = whole.clone();
        file.tensors.retain(|(info, _)| info.name.starts_with("blk.4.") == is_head);
        file.write(folder.path())
    };
    let trunk = part(false, &folders[0]);
    let head = part(true, &folders[1]);
    let expected = draft_logits(backend, &whole.write(folders[2].path()), &[]);
    draft_logits(backend, &trunk, &["--mtp", head.to_str().unwrap()])
        .assert_equal(&expected, "a separate file");

    let command = |mtp: &std::path::Path| {
        let mut command = backend.command("run", &trunk);
        command.args(["Hi", "--max-tokens", "2", "--mtp"]).arg(mtp);
        command
    };
    let wider = Blueprint { hidden: 160, ..with_head() }.file().write(folders[2].path());
    fails(&mut command(&wider), 1, "must be 128, as in the model");
    fails(
        backend.logits_command(&trunk, &[1, 2], &folders[2]).args(["--draft-out", "d.npy"]),
        1,
        "no draft head",
    );
    fs::write(folders[2].path().join("dense.bin"), "").unwrap();
    let mut packed = command(folders[2].path());
    succeeds(&mut packed);
    assert!(
        String::from_utf8(packed.output().unwrap().stderr).unwrap().contains("give `--mtp flash-next-mtp`")
    );
}
