//! The prefix cache: a warm request reads only what is new, and gives the bits of a cold one.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::TempDir;
use varve_engine::{Engine, Event, KvFormat, Logprobs, Model, Options, Request};
use varve_gguf::Gguf;
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::generation::sampled;
use crate::harness::{Backend, some_tokens};

on_every_backend!(
    interleaved_and_edited_conversations_equal_cold_runs,
    the_cache_stays_within_its_ram,
    conversations_survive_a_restart_unless_their_files_are_damaged,
    saved_conversations_follow_the_layers_to_any_split_and_residency,
    conversations_saved_in_version_1_go_on,
    the_folder_stays_within_its_size_and_serves_one_model,
    a_request_that_made_way_gets_its_pages_back_from_the_folder,
);

/// The tokens of a message; the last two open the next one.
const MESSAGE: usize = 23;

fn start(backend: Backend, blueprint: &Blueprint, choose: impl FnOnce(&mut Options)) -> Engine {
    start_model(backend, blueprint.model(), choose)
}

fn start_model(backend: Backend, model: Model, choose: impl FnOnce(&mut Options)) -> Engine {
    backend.engine(model, |options| {
        options.plan.prefill = Some(32);
        options.plan.max_context = Some(128);
        options.plan.window = Some(2);
        choose(options);
    })
}

/// What follows the messages with these seeds, with its log-probabilities, and how many tokens were reused.
fn turn(engine: &Engine, messages: &[u32], cache: bool) -> (Vec<Option<Logprobs>>, usize) {
    let prompt: Vec<u32> = messages.iter().flat_map(|&seed| some_tokens(MESSAGE, seed)).collect();
    let checkpoints = (1..=messages.len()).map(|count| count * MESSAGE - 2).collect();
    answer(engine, Request { checkpoints, cache, logprobs: Some(3), ..sampled(prompt, 3, 1) })
}

fn answer(engine: &Engine, request: Request) -> (Vec<Option<Logprobs>>, usize) {
    let mut answer = Vec::new();
    for event in engine.generate(request).unwrap() {
        match event.unwrap() {
            Event::Token { logprobs, .. } => answer.push(logprobs),
            Event::Finished(summary) => return (answer, summary.reused_tokens),
            _ => {}
        }
    }
    panic!("the answer has no end")
}

/// Checks each turn against a cold run, and returns how many whole messages it did not read again.
fn check_turns(warm: &Engine, cold: &Engine, turns: &[&[u32]]) -> Vec<usize> {
    let check = |messages: &&[u32]| {
        let (answer, reused) = turn(warm, messages, true);
        assert_eq!((answer, 0), turn(cold, messages, false), "{messages:?}");
        (reused + 2) / MESSAGE
    };
    turns.iter().map(check).collect()
}

fn interleaved_and_edited_conversations_equal_cold_runs(backend: Backend) {
    let turns: [&[u32]; 8] = [
        &[1, 2],
        &[1, 2, 3],
        &[7, 8, 9, 10],
        &[1, 2, 3, 4, 5],
        &[1, 6],
        &[1, 2, 3, 11, 5],
        &[7, 8, 9, 10],
        &[1, 2, 3, 4, 5],
    ];
    for blueprint in [
        Blueprint::qwen4exp(),
        Blueprint::granitemoe(),
        Blueprint { layers: 2, ..Blueprint::gpt_oss() },
        Blueprint { layers: 2, ..Blueprint::inkling2_loop() },
    ] {
        let cold = start(backend, &blueprint, |_| {});
        // One slot and two pages, so that every turn swaps out another conversation; then room for all on two stages.
        let tight = start(backend, &blueprint, |_| {});
        let split = start(backend.split(), &blueprint, |options| {
            options.plan.layer_split = vec![1];
            options.plan.batch = Some(6);
        });
        for warm in [tight, split] {
            assert_eq!(check_turns(&warm, &cold, &turns), [0, 2, 0, 3, 1, 3, 4, 5]);
            assert_eq!(warm.status().pages_in_use, 0);
        }
        assert_eq!(cold.status().cache.checkpoints, 0);
    }
}

fn the_cache_stays_within_its_ram(backend: Backend) {
    let blueprint = Blueprint { state_size: 64, ..Blueprint::qwen4exp() };
    let cold = start(backend, &blueprint, |_| {});
    for mib in [0, 1] {
        let warm = start(backend, &blueprint, |options| options.plan.conversation_cache_mib = Some(mib));
        let long = [1, 2, 3, 4, 5];
        check_turns(&warm, &cold, &[&long]);
        for seed in 10..15 {
            turn(&warm, &[seed], true);
            assert!(warm.status().cache.ram_bytes <= mib << 20);
        }
        let reused = check_turns(&warm, &cold, &[&long])[0];
        assert_eq!(reused >= 3, mib > 0, "short requests leave the long conversation alone");
    }
}

/// The length of each of the cache's files, by its path.
fn files(folder: &Path) -> Vec<(std::path::PathBuf, u64)> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries
        .map(|entry| (entry.path(), entry.metadata().unwrap().len()))
        .filter(|(_, bytes)| *bytes > 0)
        .collect()
}

fn conversations_survive_a_restart_unless_their_files_are_damaged(backend: Backend) {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage); 5] = [
        ("piece", |bytes| *bytes.last_mut().unwrap() ^= 1),
        ("piece", |bytes| bytes.truncate(100)),
        ("index", |bytes| bytes[12] ^= 1),
        ("index", |bytes| bytes.truncate(3)),
        // The first page stands for the state too, under a right checksum.
        ("index", |bytes| {
            // The header, the salt, the layout and the stamp of one file come before the count of tokens.
            let count = 40 + 32 + 8 + 4 + 8;
            let state = count + 8 + 4 * u32::from_le_bytes(*bytes[count..].first_chunk().unwrap()) as usize;
            bytes.copy_within(state + 8..state + 16, state);
            let checksum = crc32fast::hash(&bytes[40..]);
            bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
        }),
    ];
    for blueprint in [Blueprint::qwen4exp(), Blueprint::granitemoe()] {
        let cold = start(backend, &blueprint, |_| {});
        let folder = TempDir::new().unwrap();
        let restart = || {
            start(backend, &blueprint, |options| {
                options.machine.conversation_dir = Some(folder.path().into())
            })
        };
        assert_eq!(check_turns(&restart(), &cold, &[&[1, 2], &[1, 2, 3], &[7]]), [0, 2, 0]);
        assert_eq!(check_turns(&restart(), &cold, &[&[1, 2, 3, 4], &[1, 2, 9], &[7, 8]]), [3, 2, 1]);
        for (extension, damage) in damages {
            for (path, _) in
                files(folder.path()).iter().filter(|(path, _)| path.extension().unwrap() == extension)
            {
                let mut bytes = fs::read(path).unwrap();
                damage(&mut bytes);
                fs::write(path, bytes).unwrap();
            }
            assert_eq!(check_turns(&restart(), &cold, &[&[1, 2]]), [0]);
        }
    }
}

fn saved_conversations_follow_the_layers_to_any_split_and_residency(backend: Backend) {
    let blueprint = Blueprint { draft_head: true, ..Blueprint::qwen4exp() };
    let cold = start(backend, &blueprint, |_| {});
    let folder = TempDir::new().unwrap();
    let restart = |cuts: &[usize], choose: fn(&mut Options)| {
        start(if cuts.is_empty() { backend } else { backend.split() }, &blueprint, |options| {
            options.machine.conversation_dir = Some(folder.path().into());
            options.plan.layer_split = cuts.to_vec();
            choose(options);
        })
    };
    assert_eq!(check_turns(&restart(&[1], |_| {}), &cold, &[&[1]]), [0]);
    assert_eq!(
        check_turns(&restart(&[], |options| options.plan.kv_resident = Some(32)), &cold, &[&[1, 2]]),
        [1]
    );
    assert_eq!(
        check_turns(&restart(&[3], |options| options.plan.window = Some(4)), &cold, &[&[1, 2, 3]]),
        [2]
    );
    assert_eq!(check_turns(&restart(&[], |_| {}), &cold, &[&[1, 2, 3, 4]]), [3]);
    let stretched = restart(&[], |options| options.model.rope_scale = Some(2.0));
    assert_eq!(turn(&stretched, &[1, 2], true).1, 0);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn on_gpu_saved_conversations_belong_to_one_number_of_cpu_layers() {
    let blueprint = Blueprint { draft_head: true, ..Blueprint::qwen35() };
    let folder = TempDir::new().unwrap();
    let restart = |cpu_layers: usize| {
        start(Backend::GPU, &blueprint, |options| {
            options.machine.conversation_dir = Some(folder.path().into());
            options.plan.cpu_layers = Some(cpu_layers);
        })
    };
    let cold = start(Backend::GPU, &blueprint, |options| options.plan.cpu_layers = Some(1));
    assert_eq!(check_turns(&restart(1), &cold, &[&[1]]), [0]);
    assert_eq!(check_turns(&restart(1), &cold, &[&[1, 2]]), [1]);
    for other in [0, 2] {
        assert_eq!(turn(&restart(other), &[1, 2], true).1, 0);
    }
}

/// The files hold message 1 of this model on each back end, with codes of each width. Users have such files, so a
/// change that fails here needs a migration, never new files.
fn conversations_saved_in_version_1_go_on(backend: Backend) {
    let blueprint = Blueprint {
        draft_head: true,
        layers: 2,
        hidden: 64,
        streams: 2,
        kv_heads: 1,
        head_size: 64,
        key_heads: 1,
        value_heads: 2,
        dense_format: Format::F16,
        gate_up_formats: vec![Format::F16],
        down_formats: vec![Format::F16],
        ..Blueprint::qwen4exp()
    };
    let folder = TempDir::new().unwrap();
    let model_folder = TempDir::new().unwrap();
    let model = Model::load(&Gguf::open(blueprint.file().write(model_folder.path())).unwrap()).unwrap();
    let saved = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/conversations/version-1");
    for (path, _) in files(&saved) {
        fs::copy(&path, folder.path().join(path.file_name().unwrap())).unwrap();
    }
    for kv in [KvFormat::Fp16, KvFormat::K8V4, KvFormat::Q4_0] {
        let engine = start_model(backend, model.clone(), |options| {
            options.plan.kv = kv;
            options.machine.conversation_dir = Some(folder.path().into());
        });
        let [cold, warm] = [false, true].map(|cache| {
            let request = Request::new(some_tokens(MESSAGE + 1, 1), 1);
            let request = Request { cache, logprobs: Some(blueprint.vocabulary), ..request };
            let (mut answer, reused) = answer(&engine, request);
            assert_eq!(reused, if cache { MESSAGE } else { 0 }, "{kv}");
            BTreeMap::from_iter(answer.remove(0).unwrap().best)
        });
        // A later release may round otherwise.
        let worst = cold.iter().map(|(token, logprob)| (logprob - warm[token]).abs()).fold(0.0, f32::max);
        assert!(worst < 0.005, "{kv}: a log-probability is off by {worst}");
    }
}

fn the_folder_stays_within_its_size_and_serves_one_model(backend: Backend) {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("notes.piece"), "").unwrap();
    let in_folder = |options: &mut Options| {
        options.machine.conversation_dir = Some(folder.path().into());
        options.machine.conversation_dir_mib = Some(1);
    };
    for seed in [1, 2] {
        let blueprint = Blueprint { seed, state_size: 64, ..Blueprint::qwen4exp() };
        let engine = start(backend, &blueprint, in_folder);
        let reused: Vec<_> = (1..6).map(|first| turn(&engine, &[first, 9], true).1).collect();
        assert_eq!(reused, [0; 5], "another model's conversations are not used");

        let mut options = Options::default();
        options.plan.gpus = "none".parse().unwrap();
        in_folder(&mut options);
        let refusal = Engine::start(blueprint.model(), &options, &|_| {}).err().unwrap();
        assert!(refusal.to_string().contains("another process is using it"));
        drop(engine);
        let bytes: u64 = files(folder.path()).iter().map(|(_, bytes)| bytes).sum();
        assert!((1 << 19..=1 << 20).contains(&bytes), "{bytes} bytes");
    }
    assert!(folder.path().join("notes.piece").exists());
}

fn a_request_that_made_way_gets_its_pages_back_from_the_folder(backend: Backend) {
    let blueprint = Blueprint::granitemoe();
    let folder = TempDir::new().unwrap();
    let restart = || {
        start(backend, &blueprint, |options| {
            options.plan.batch = Some(2);
            options.plan.kv_tokens = Some(192);
            options.plan.max_context = Some(192);
            options.machine.conversation_dir = Some(folder.path().into());
            options.plan.conversation_cache_mib = Some(0);
        })
    };
    let younger = || sampled(some_tokens(70, 1), 12, 1);
    let (expected, _) = restart().generate(younger()).unwrap().wait().unwrap();
    // The older one soon needs a second page, and later the third, in which the younger one's first lies.
    let engine = restart();
    let mut responses = engine.generate_all([sampled(some_tokens(58, 2), 75, 1), younger()]).unwrap();
    let (tokens, summary) = responses.remove(1).wait().unwrap();
    assert_eq!((tokens, summary.reused_tokens), (expected, 69));
}

/// On the CPU, where the phases of rows round alike, nothing that the cache does may show.
#[test]
fn random_crowds_in_little_room_equal_cold_runs() {
    let mut state = 1_u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % limit
    };
    for round in 0..4 {
        let blueprint = match round % 2 {
            0 => Blueprint { draft_head: true, layers: 2, ..Blueprint::qwen4exp() },
            _ => Blueprint { layers: 2, ..Blueprint::granitemoe() },
        };
        let folder = TempDir::new().unwrap();
        let cold = start(Backend::CPU, &blueprint, |options| {
            options.plan.max_context = Some(256);
            options.plan.window = Some(1);
        });
        let mut texts = vec![some_tokens(70, 0)];
        for _restart in 0..2 {
            let warm = start(Backend::CPU, &blueprint, |options| {
                options.plan.max_context = Some(256);
                options.plan.kv_tokens = Some(320);
                options.plan.batch = Some(3);
                options.plan.window = Some(4);
                options.plan.layer_split = vec![1; round / 2];
                options.plan.conversation_cache_mib = Some(1);
                options.machine.conversation_dir_mib = Some(2);
                options.machine.conversation_dir = Some(folder.path().into());
            });
            for _ in 0..4 {
                let mut branch = || {
                    let text = &texts[below(texts.len())];
                    let kept = if below(2) == 0 { text.len() } else { below(text.len()) }.min(170);
                    (
                        [&text[..kept], &some_tokens(1 + below(40), below(200) as u32)].concat(),
                        below(40),
                        below(8) == 0,
                    )
                };
                let crowd = [(); 5].map(|()| branch());
                let request = |(prompt, max_tokens, _): &(Vec<u32>, usize, bool)| Request {
                    checkpoints: vec![prompt.len() / 2, prompt.len() - 1],
                    ..sampled(prompt.clone(), *max_tokens, 1)
                };
                for (asked, mut response) in
                    crowd.iter().zip(warm.generate_all(crowd.iter().map(request)).unwrap())
                {
                    if asked.2 {
                        response.next();
                        continue;
                    }
                    let (tokens, _) = response.wait().unwrap();
                    let expected = cold.generate(Request { cache: false, ..request(asked) }).unwrap();
                    assert_eq!(tokens, expected.wait().unwrap().0);
                    texts.push([&asked.0[..], &tokens].concat());
                }
            }
        }
    }
}
