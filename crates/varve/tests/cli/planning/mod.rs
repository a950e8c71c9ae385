//! `varve plan` on three PCs that people own. `UPDATE_SNAPSHOTS=1` rewrites the expected maps.

mod cpu_layers;
mod other_gpus;
mod properties;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;
use varve_engine::Model;
use varve_hub::catalogue;
use varve_model::testing::Blueprint;

use crate::harness::{Backend, fails, succeeds, varve};

const RIG_A: &str = "iq2_xs --assume-gpu rtx3090,rtx3060@x4 --assume-ram-gib 122 --assume-cores 8 \
                     --max-context 131072 --kv int8 --kv-resident 32768";
const RIG_B: &str = "ud-q4_k_xl --assume-gpu rtx3090,rtx3080ti@x4 --assume-cores 8 --max-context 262144 \
                     --resident-budget-gib 64";
const RIG_C: &str = "ud-iq4_xs --assume-gpu v100-32gb,v100-32gb --assume-ram-gib 125 --assume-cores 16";

/// `varve plan`, with no hub to reach.
fn command(rig: &str, more: &str) -> Command {
    let mut words = rig.split_whitespace().chain(more.split_whitespace());
    let mut command = varve("plan", Path::new(words.next().unwrap()));
    command.env("HF_ENDPOINT", "no hub").args(words);
    command
}

fn planned(rig: &str, more: &str) -> Value {
    serde_json::from_str(&succeeds(command(rig, more).arg("--json"))).unwrap()
}

fn slots(plan: &Value) -> u64 {
    plan["stages"].as_array().unwrap().iter().map(|stage| stage["expert_slots"].as_u64().unwrap()).sum()
}

fn predicted(plan: &Value, what: &str) -> f64 {
    plan["predicted"][what].as_f64().unwrap()
}

fn has_note(plan: &Value, words: &str) -> bool {
    plan["notes"].to_string().contains(words)
}

fn speeds(plan: &Value) -> String {
    let [decode, prefill] = ["decode_tok_s", "prompt_tok_s"].map(|what| predicted(plan, what));
    format!("{decode:.0} tok/s in decode and {prefill:.0} in prefill")
}

fn check_snapshot(name: &str, rig: &str, more: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/cli/planning/{name}.txt"));
    let map = succeeds(&mut command(rig, more));
    if env::var_os("UPDATE_SNAPSHOTS").is_some() {
        fs::write(&file, &map).unwrap();
    }
    let expected = fs::read_to_string(&file).unwrap().replace('\r', "");
    assert!(map == expected, "{} differs; if this is right, set UPDATE_SNAPSHOTS=1:\n{map}", file.display());
}

#[test]
fn rig_a_fills_its_slow_gpu_if_it_is_named_and_is_never_slower_for_having_it() {
    check_snapshot("rig-a", RIG_A, "--gpu 0,1");
    let [named, offered, alone] = ["--gpus 0,1", "", "--gpu 0"].map(|gpus| planned(RIG_A, gpus));
    assert!(slots(&named) >= 14_463, "{named}");
    assert!(predicted(&offered, "decode_tok_s") >= predicted(&alone, "decode_tok_s"));
    assert_eq!(
        offered["stages"].as_array().unwrap().len() == 1,
        has_note(&offered, &format!("--gpu all uses it, at {}", speeds(&named)))
    );
    let fastest = planned(RIG_A, "--gpu 1,0 --layer-split 1");
    assert!(named["reasons"].to_string().contains(&format!("-split 1 would give {}", speeds(&fastest))));

    for gpus in ["", "--gpu 0,1"] {
        let bad = planned(RIG_A, &format!("{gpus} --layer-split 3"));
        assert!(has_note(&bad, &format!("(RTX 3090) alone is estimated at {}", speeds(&alone))), "{bad}");
        assert!(has_note(&bad, "and --gpu 1,0 --layer-split") && has_note(&bad, &speeds(&named)), "{bad}");
    }
}

#[test]
fn experts_are_prefetched_wherever_pcie_may_bring_them() {
    let rig = "iq2_xs --assume-ram-gib 64 --assume-cores 6 --assume-gpu";
    let ahead = |more| planned(rig, more)["stages"][0]["prefetch"].as_u64().unwrap();
    let some = ["rtx3060", "rtx3060 --pcie-frac 1", "rtx3060@x4", "rtx3060 --resident-budget-gib 8"];
    assert!(some.into_iter().all(|more| ahead(more) > 0));
    let none = [
        "h100",
        "rtx3060 --pcie-frac 0.3",
        "rtx3060 --expert-cache 1",
        "h100 --prefetch 2",
        "rtx3060 --expert-cache 0 --prefetch 2",
        "rtx3060 --resident-budget-gib 0 --prefetch 2",
        "rtx3060,rtx3090 --gpu 0,1 --layer-split 1 --expert-cache 100 --prefetch 2",
    ];
    assert_eq!(none.map(ahead), [0; 7]);
    let reasons = planned(rig, "rtx3060 --pcie-frac 0.3")["reasons"].to_string();
    assert!(reasons.contains("--prefetch 0: it would exceed"), "{reasons}");
    let split = planned(rig, "rtx3060,rtx3090 --gpu 0,1 --layer-split 24 --vram-limit-mib 10000");
    assert!(split["reasons"].to_string().contains("--prefetch 9 on GPU 0, 5 on GPU 1:"), "{split}");

    let [own, without] = ["auto", "0"]
        .map(|count| predicted(&planned(rig, &format!("rtx3060 --prefetch {count}")), "decode_tok_s"));
    assert!(own > without, "{own} {without}");
}

#[test]
fn the_automatic_context_suits_an_agent_and_costs_a_short_conversation_little() {
    let pcs =
        [("iq2_xs", "rtx5070ti", 56, 128), ("iq2_xs", "rtx3060", 27, 64), ("qwen3.6", "rtx4060", 27, 64)];
    for (model, gpu, ram_gib, least) in pcs {
        let rig = format!("{model} --assume-gpu {gpu} --assume-ram-gib {ram_gib} --assume-cores 6");
        let [automatic, short] =
            ["", "--max-context 32768 --kv-tokens 32768"].map(|more| planned(&rig, more));
        let [context, pool] = ["max_context", "kv_tokens"].map(|key| automatic[key].as_u64().unwrap());
        assert!(context >= least * 1024 && pool == context + 32768, "{automatic}");
        assert!(predicted(&automatic, "decode_tok_s") >= 0.97 * predicted(&short, "decode_tok_s"));
    }
}

#[test]
fn a_given_conversation_cache_takes_its_ram_from_the_experts() {
    let rig = "iq2_xs --assume-gpu rtx3060 --assume-ram-gib 28 --assume-cores 8";
    let experts =
        ["", "--conversation-cache-mib 20480"].map(|more| planned(rig, more)["resident_gib"].clone());
    assert_eq!(experts, [24.0, 4.0]);
    for mib in [30_000, u64::MAX] {
        let mut too_large = command(rig, &format!("--conversation-cache-mib {mib}"));
        fails(&mut too_large, 1, "it fits with --conversation-cache-mib auto");
    }
}

#[test]
fn a_plan_for_the_cpu_counts_kv_and_state() {
    let rig = "iq2_xs --gpu none --assume-ram-gib 48 --assume-cores 8";
    let [short, long] = ["32768", "1048576"]
        .map(|tokens| planned(rig, &format!("--max-context {tokens} --kv-tokens {tokens}")));
    let [short_gib, long_gib] = [&short, &long].map(|plan| plan["kv_ram_gib"].as_f64().unwrap());
    // Twelve layers keep 2,048 bytes of KV and 64 of block keys for a token.
    assert!((long_gib - short_gib - 24.75 * 31.0 / 32.0).abs() < 0.02 && short_gib > 1.5, "{short} {long}");
    assert!(has_note(&long, "read from the disk") && !has_note(&short, "read from the disk"));
    assert!(predicted(&long, "decode_tok_s") < predicted(&short, "decode_tok_s"));
    assert!(succeeds(&mut command(rig, "")).contains("KV and state"));
}

#[test]
fn a_value_that_is_planned_otherwise_has_a_note_and_is_not_called_given() {
    let cases = [
        ("iq2_xs --prefill 16384", "so a chunk has 2048 tokens"),
        ("iq2_xs --prefill 16384 --gpu none", "so a chunk has 2048 tokens"),
        ("iq2_xs --expert-cache 99999", "there are: 24576 on GPU 0"),
        ("iq2_xs --prefetch 2", "--prefetch 2 has no effect: it needs experts in RAM"),
        ("iq2_xs --kv-resident 7", "--kv-resident 7 has no effect: so small"),
        ("iq2_xs --kv-resident 9000", "--kv-resident 9000 has no effect: it is more"),
        ("granite --kv-resident 1024", "--kv-resident 1024 has no effect: dense"),
    ];
    for (options, note) in cases {
        let plan = planned(options, "--assume-gpu h100 --assume-cores 8 --max-context 2048 --batch 1");
        assert!(has_note(&plan, note) && !plan["reasons"].to_string().contains("as given"), "{plan}");
    }
}

#[test]
fn too_long_a_context_is_refused_with_the_real_limit() {
    let rig = "iq2_xs --gpu none --max-context 2000000";
    fails(
        &mut command(rig, ""),
        1,
        "expected 1 to 1048576, got 2000000; a longer context needs --rope-scale",
    );
    fails(&mut command(rig, "--rope-scale 2"), 1, "expected 1 to 524288, got 2000000; a higher --rope-scale");
    assert_eq!(planned(rig, "--rope-scale 8")["max_context"], 2_000_000);
}

#[test]
fn logits_names_unused_options_and_refuses_a_missing_ranking() {
    let folder = TempDir::new().unwrap();
    let model = Blueprint::qwen4exp().file().write(folder.path());
    let logits = || Backend::CPU.logits_command(&model, &[1, 2], &folder);
    fs::write(folder.path().join("damaged.bin"), "?").unwrap();
    let cases = [
        (["--mtp", "missing.gguf"], "not read without --draft-out"),
        (["--spec", "99"], "--step sets the rows"),
        (["--expert-profile", "damaged.bin"], "is ignored"),
        (["--expert-profile", "data/expert-profile.bin"], "is ignored"),
    ];
    for (options, warning) in cases {
        let output = logits().args(options).output().unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stderr).contains(warning),
            "{output:?}"
        );
    }
    fails(logits().args(["--expert-profile", "missing.bin"]), 1, "there is no file missing.bin");
}

#[test]
fn rig_b_keeps_its_budget_and_gains_from_the_split() {
    check_snapshot("rig-b", RIG_B, "--assume-ram-gib 84.7");
    let alone = planned(RIG_B, "--assume-ram-gib 84.7 --gpu 0");
    for ram in ["64.5", "67", "84.7", "256"] {
        let plan = planned(RIG_B, &format!("--assume-ram-gib {ram} --gpu 0,1"));
        assert!(plan["resident_gib"].as_f64().unwrap() <= 64.0 && plan["file_gib"] == 0.0, "{plan}");
        assert_eq!(has_note(&plan, "may swap"), ["64.5", "67"].contains(&ram), "{plan}");
        if ram == "84.7" {
            assert!(predicted(&plan, "decode_tok_s") > predicted(&alone, "decode_tok_s"));
            assert!(predicted(&plan, "turn_seconds") < predicted(&alone, "turn_seconds"));
        }
    }
    fails(&mut command(RIG_B, "--assume-ram-gib 48"), 1, "--resident-budget-gib 44 fits");
    let suggested = planned(&RIG_B.replace("gib 64", "gib 44"), "--assume-ram-gib 48");
    assert!(!has_note(&suggested, "may swap"), "{suggested}");
}

#[test]
fn rig_c_overlaps_small_chunks_and_keeps_its_slots_with_a_million_tokens() {
    check_snapshot("rig-c", RIG_C, "--max-context 131072");
    let options = ["--max-context 131072", "--max-context 131072 --prefill 32768", "--max-context 1048576"];
    let [own, one_chunk, million] = options.map(|more| planned(RIG_C, more));
    assert!(
        slots(&own) >= 21_000 && own["prefill_chunk"].as_u64().unwrap() <= 16_384 && own["batch_groups"] == 2
    );
    assert!(predicted(&own, "long_prompt_tok_s") > 1.2 * predicted(&one_chunk, "long_prompt_tok_s"));
    assert!(one_chunk["prefill_chunk"] == 32_768 && has_note(&one_chunk, "slower than chunks of"));
    assert!(10 * slots(&million) > 9 * slots(&own), "{million}");
}

#[test]
fn a_gpu_that_only_slows_the_other_is_left_out_with_the_reason() {
    let rig = "iq2_xs --assume-gpu rtx2060@x1,rtxpro6000 --assume-ram-gib 64 --assume-cores 8";
    let offered = planned(rig, "");
    let named = planned(rig, "--gpu all");
    assert!(offered["stages"][0]["gpu"] == 1 && offered["stages"][0]["last_layer"] == 47);
    assert!(has_note(&offered, "GPU 0 (RTX 2060) is left out"));
    assert!(has_note(&offered, &format!("--gpu all uses it, at {}", speeds(&named))), "{offered}");
    assert!(named["stages"][1].is_object() && has_note(&named, "GPU 1 (RTX PRO 6000) alone"));
}

#[test]
fn a_shortage_is_named_with_the_options_that_help() {
    let rig = "iq2_xs --assume-gpu rtx2070 --assume-ram-gib 64";
    let mut too_long = command(rig, "--max-context 262144 --kv-resident 0");
    fails(&mut too_long, 1, "MiB short: layers 0 to 47 need");
    fails(&mut too_long, 1, "it fits with --kv-resident auto, or with --max-context 131072");
    fails(&mut command(rig, "--max-context 200000 --kv-resident 0"), 1, "or with --kv int8");
    fails(
        &mut command("iq2_xs --assume-gpu rtx2070", "--vram-reserve-mib 5000"),
        1,
        "fits with --vram-reserve-mib 0",
    );
    fails(&mut command(rig, "--expert-cache 9000"), 1, "experts, not 9000");
    fails(&mut command("iq2_xs", "--assume-gpu rtx9090"), 2, "rtx5070");
}

#[test]
fn a_settings_file_is_planned_with_its_draft_head_and_vision_encoder_and_nothing_is_downloaded() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("config.toml");
    fs::write(
        &file,
        "model = 'iq2_xs'\nmtp = 'flash-next-mtp'\nmax-context = '64K'\nvision = true\nbatch-groups = 3",
    )
    .unwrap();
    let plan = planned("--config", &format!("{} --assume-gpu h100", file.display()));
    assert_eq!([slots(&plan), plan["max_context"].as_u64().unwrap()], [49 * 512, 65_536]);
    let map = succeeds(&mut command("--config", &format!("{} --assume-gpu rtx3060", file.display())));
    assert!(map.contains("vision encoder         0.8"), "{map}");
    assert!(plan["batch_groups"] == 3 && plan["sizes_are_estimates"] == true);
}

#[test]
fn a_file_is_planned_for_the_cpu() {
    let folder = TempDir::new().unwrap();
    let model = Blueprint::qwen4exp().file().write(folder.path());
    let plan = planned(model.to_str().unwrap(), "--gpu none");
    assert!(plan["stages"][0]["device"] == "CPU" && plan["sizes_are_estimates"] == false);
    assert!(predicted(&plan, "prompt_tok_s") > predicted(&plan, "decode_tok_s"));
}

#[test]
fn the_catalogues_outlines_are_models_of_the_published_sizes() {
    let experts_gb = [
        ("q2_0", 34.0),
        ("iq2_xs", 35.5),
        ("iq3_xxs", 42.9),
        ("iq3_s", 50.3),
        ("ud-iq4_xs", 59.5),
        ("ud-q4_k_xl", 77.0),
    ];
    for entry in catalogue().iter().filter(|entry| !entry.is_extra) {
        let gguf = entry.outline().expect(&entry.name);
        let mut model = Model::load(&gguf).expect(&entry.name);
        if let Some(vision_encoder) =
            catalogue().iter().find(|vision_encoder| entry.mmproj.as_ref() == Some(&vision_encoder.name))
        {
            model.load_vision_encoder(&vision_encoder.outline().unwrap(), 1..=1).expect(&vision_encoder.name);
        }
        let bytes = |part: &str| -> f64 {
            let tensors = gguf.tensors().iter().filter(|tensor| tensor.info.name.contains(part));
            tensors.map(|tensor| tensor.data.len() as f64).sum()
        };
        let experts = bytes("_exps.") / 1e9;
        let all = bytes("") / entry.download_bytes() as f64;
        let is_converted = entry.quant.is_none();
        assert!(
            experts_gb.iter().all(|(name, gb)| *name != entry.name || (experts - gb).abs() < 0.1),
            "{experts}"
        );
        assert!(is_converted || (all - 1.0).abs() < 0.005, "{}: {all}", entry.name);
    }
}
