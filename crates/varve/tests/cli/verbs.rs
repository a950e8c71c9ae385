//! What `bench`, `inspect` and `logits` print, and the options that they refuse.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;
use varve_model::testing::Blueprint;

use crate::harness::{Backend, fails, succeeds, varve};

on_every_backend!(
    bench_measures_each_setting_and_counts_only_its_own_rows,
    bench_prints_a_profile_for_each_phase,
    bench_computes_the_bytes_of_a_step
);

fn bench_measures_each_setting_and_counts_only_its_own_rows(backend: Backend) {
    let (folder, blueprint) = (TempDir::new().unwrap(), Blueprint::qwen4exp());
    let mut command = backend.command("bench", &blueprint.file().write(folder.path()));
    command.args(["--prompt", "9,70", "--clients", "1,3", "--generate", "5", "--batch", "2", "--json"]);
    let lines = succeeds(command.args(["--spec", "0", "--kv", "fp16"]));
    let reports: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(reports.len(), 4);
    for (report, (prompt, clients)) in reports.iter().zip([(9, 1), (9, 3), (70, 1), (70, 3)]) {
        let rows = |stats: &str| {
            let uses: u64 = report[stats]["experts"]
                .as_object()
                .unwrap()
                .values()
                .map(|uses| uses.as_u64().unwrap())
                .sum();
            uses as usize / (blueprint.layers * blueprint.experts_used)
        };
        assert_eq!(
            ["prompt_stats", "decode_stats", "stats"].map(rows),
            [prompt, 5, prompt + 5].map(|rows| rows * clients)
        );
        for key in ["prompt_tok_s", "decode_tok_s", "peak_ram_mib"] {
            assert!(report[key].as_f64().unwrap() > 0.0, "{key}");
        }
        let [peak, planned] = ["peak_vram_mib", "planned_vram_mib"].map(|key| report[key].as_u64().unwrap());
        assert_eq!(peak == 0, backend.gpu == "none");
        // On a real GPU other programs count too.
        assert!(peak <= planned || std::env::var_os("CUDA_SIM_GPUS").is_none(), "{peak} of {planned} MiB");
    }
}

fn bench_computes_the_bytes_of_a_step(backend: Backend) {
    // Every row uses all experts, so a step reads each matrix of the file once, however many rows it has.
    let file = Blueprint { experts: 4, experts_used: 4, ..Blueprint::qwen4exp() }.file();
    let bytes_of = |is_wanted: &dyn Fn(&str) -> bool| -> usize {
        file.tensors.iter().filter(|(info, _)| is_wanted(&info.name)).map(|(_, data)| data.len()).sum()
    };
    let others = ["_exps", "token_embd", "norm", "conv1d", "ssm_dt"];
    let dense = bytes_of(&|name| !others.iter().any(|part| name.contains(part)) && !name.ends_with("ssm_a"));
    let experts = bytes_of(&|name| name.contains("_exps"));
    // A context of 42 has 10 blocks of 4 tokens, of which a row selects 4, and 2 further tokens.
    let kv = 2 * ((4 * 4 + 2) * 2 * 2 * 32 * 2 + 10 * 32 * 2);
    let state = 2 * 4 * 32 * 32 * 4;

    let folder = TempDir::new().unwrap();
    let mut command = backend.split().command("bench", &file.write(folder.path()));
    command.args(["--prompt", "41", "--generate", "1", "--clients", "1,2", "--spec", "0"]);
    command.args(["--layer-split", "2", "--batch-groups", "1"]);
    assert!(succeeds(&mut command).contains("RAM, computed: "));
    let lines = succeeds(command.arg("--json"));
    assert_eq!(lines.lines().count(), 2);
    for (clients, line) in (1..).zip(lines.lines()) {
        let reads = serde_json::from_str::<Value>(line).unwrap()["step_reads"].take();
        let expected = [dense, experts, clients * kv, clients * state];
        assert_eq!(
            ["dense_bytes", "expert_bytes", "kv_bytes", "state_bytes"].map(|key| &reads[key]),
            expected
        );
        assert_eq!(reads["total_bytes"], expected.iter().sum::<usize>());
        assert_eq!(reads["stages"][1]["state_bytes"], clients * state / 2);
        assert_eq!(reads["computed"], true);
    }
}

fn bench_prints_a_profile_for_each_phase(backend: Backend) {
    let folder = TempDir::new().unwrap();
    let mut command = backend.command("bench", &Blueprint::granitemoe().file().write(folder.path()));
    let text = succeeds(command.args(["--prompt", "8", "--generate", "2", "--profile"]));
    for part in ["1 × (8 prompt tokens + 2 generated)", "tok/s", "prompt kernels:", "decode kernels:"] {
        assert!(text.contains(part), "expected {part:?} in: {text}");
    }
    let projection = text.lines().rfind(|line| line.ends_with("project: attention in"));
    assert_eq!(
        projection.map(|line| line.split_whitespace().count()),
        (backend.gpu != "none").then_some(10),
        "{text}"
    );
}

#[test]
fn a_report_holds_the_ladder_that_fits_the_context_and_no_path() {
    let folder = TempDir::new().unwrap();
    let mut command = Backend::CPU.command("bench", &Blueprint::granitemoe().file().write(folder.path()));
    succeeds(command.current_dir(&folder).args(["--generate", "2", "--max-context", "40", "--report"]));
    let [markdown, json, svg] = ["md", "json", "svg"]
        .map(|kind| fs::read_to_string(folder.path().join(format!("varve-report/report.{kind}"))).unwrap());
    let measurements = serde_json::from_str::<Value>(&json).unwrap()["measurements"].take();
    for (at, clients) in [1, 2, 4, 8].into_iter().enumerate() {
        let speed = format!("{:.1}", measurements[at]["decode_tok_s"].as_f64().unwrap());
        let label = format!("{clients} × 38 tokens");
        assert!(markdown.lines().any(|row| row.contains(&label) && row.contains(&speed)), "{markdown}");
        assert!(svg.lines().any(|bar| bar.contains(&label) && bar.contains(&speed)), "{svg}");
    }
    assert!(markdown.contains(&varve_cpu::cpu_model()));
    let private = folder.path().file_name().unwrap().to_str().unwrap();
    assert!([markdown, json, svg].iter().all(|text| !text.contains(private)));
}

#[test]
fn inspect_describes_the_model() {
    let folder = TempDir::new().unwrap();
    Blueprint::qwen4exp().file().write_shards(folder.path(), 2);
    fs::write(folder.path().join("._model-00001-of-00002.gguf"), "left by macOS").unwrap();
    let text = succeeds(varve("inspect", folder.path()).args(["--metadata", "--tensors"]));
    let parts = [
        "qwen4exp.expert_count = 8",
        "blk.3.ffn_down_exps.weight",
        "4 (2 DeltaNet, 2 sparse attention)",
        "3 of 8 experts",
        "stops at [256, 258]",
        "(IQ4_NL Q2_0 Q5_1)",
        "model-00002-of-00002.gguf",
    ];
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in: {text}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_with_the_reason() {
    let folder = TempDir::new().unwrap();
    let model = Blueprint::granitemoe().file().write(folder.path());
    let logits = |tokens: &[u32]| Backend::CPU.logits_command(&model, tokens, &folder);
    let cases = [
        (["--conversation-dir-mib", "2"], 2, "--conversation-dir"),
        (["--kv", "q3"], 2, "expected fp16, int8, k8v4 or q4_0"),
        (["--max-context", "2"], 1, "needs 3 tokens, but the context holds 2"),
        (["--rope-scale", "0"], 1, "--rope-scale: expected 1 to"),
        (["--layer-split", "1,auto"], 1, "--layer-split"),
        (["--step", "33"], 1, "32"),
        (["--threads", "0"], 2, "--threads"),
        (["--pcie-frac", "1.5"], 2, "from 0 to 1"),
        (["--prefetch", "17"], 1, "--prefetch: expected 0 to 16, got 17"),
    ];
    for (arguments, status, cause) in cases {
        fails(logits(&[1, 2, 3]).args(arguments), status, cause);
    }
    fails(&mut logits(&[]), 1, "no token ids");
    fails(&mut logits(&[1, 300]), 1, "token 300 is outside the vocabulary");
    fails(Backend::CPU.command("bench", &model).args(["--max-context", "100"]), 1, "needs 640 tokens");
}
