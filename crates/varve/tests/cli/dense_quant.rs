//! `--dense-quant`: what it computes, what it saves and costs, and whose conversations it may reuse.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;
use varve_engine::{DenseQuant, Request};
use varve_gguf::Gguf;
use varve_model::Model;
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::harness::{Backend, fails, some_tokens, succeeds, varve};

on_every_backend!(the_logits_are_those_of_a_file_that_was_quantized_beforehand);

fn in_floats() -> Blueprint {
    Blueprint { dense_format: Format::F16, ..Blueprint::qwen4exp() }
}

fn the_logits_are_those_of_a_file_that_was_quantized_beforehand(backend: Backend) {
    let kept = ["token_embd", "ffn_gate_inp", "indexer", "ssm_alpha", "ssm_beta", "conv1d"];
    let mut converted = in_floats().file();
    for (info, data) in &mut converted.tensors {
        if matches!(info.format, Format::Bf16 | Format::F16)
            && !kept.iter().any(|part| info.name.contains(part))
        {
            let mut values = vec![0.0; data.len() / 2];
            varve_quant::decode(info.format, data, &mut values);
            data.truncate(Format::Q8_0.row_bytes(values.len()).unwrap());
            varve_quant::encode_q8_0(&values, data);
            info.format = Format::Q8_0;
        }
    }
    let folders = [TempDir::new().unwrap(), TempDir::new().unwrap()];
    let floats = in_floats().file().write(folders[0].path());
    let converted = converted.write(folders[1].path());
    let tokens = some_tokens(10, 1);
    for feed in [&[][..], &["--step", "2"]] {
        let logits = backend.logits(&floats, &tokens, &[feed, &["--dense-quant", "q8_0"]].concat()).0;
        logits.assert_equal(&backend.logits(&converted, &tokens, feed).0, "quantized at load");
        assert_ne!(logits.rows, backend.logits(&floats, &tokens, feed).0.rows);
    }
}

#[test]
fn each_setting_finds_only_its_own_saved_conversations() {
    let folder = TempDir::new().unwrap();
    let path = in_floats().file().write(folder.path());
    let reused = |dense_quant, length| {
        let engine = Backend::CPU.engine(Model::load(&Gguf::open(&path).unwrap()).unwrap(), |options| {
            options.machine.conversation_dir = Some(folder.path().join("conversations"));
            options.model.dense_quant = dense_quant;
        });
        engine.generate(Request::new(some_tokens(length, 1), 1)).unwrap().wait().unwrap().1.reused_tokens
    };
    assert_eq!(reused(DenseQuant::None, 70), 0);
    assert_eq!(reused(DenseQuant::Q8_0, 75), 0);
    assert_eq!(reused(DenseQuant::None, 80), 70);
    assert_eq!(reused(DenseQuant::Q8_0, 85), 75);
}

#[test]
fn a_plan_shows_the_gain_for_a_model_that_is_not_downloaded() {
    let folder = TempDir::new().unwrap();
    let settings = folder.path().join("varve.toml");
    fs::write(&settings, "dense-quant = 'q8_0'").unwrap();
    let command = || {
        let mut command = varve("plan", "iq2_xs".as_ref());
        command.args(["--assume-gpu", "rtx3090", "--assume-ram-gib", "64", "--assume-cores", "8", "--json"]);
        command
    };
    let plain: Value = serde_json::from_str(&succeeds(&mut command())).unwrap();
    let plan: Value = serde_json::from_str(&succeeds(command().arg("--config").arg(&settings))).unwrap();
    let gain = &plan["dense_quant"];
    assert!(plain["dense_quant"].is_null());
    // The hyper-connections take about 1.27 GB as BF16, of which Q8_0 saves 15 bytes in 32.
    assert!((5.5e8..6.5e8).contains(&gain["saved_bytes"].as_f64().unwrap()), "{gain}");
    assert_eq!(gain["decode_tok_s_without"], plain["predicted"]["decode_tok_s"]);
    assert!(plan["predicted"]["decode_tok_s"].as_f64() > gain["decode_tok_s_without"].as_f64());
    assert!(plan["stages"][0]["expert_slots"].as_u64() > plain["stages"][0]["expert_slots"].as_u64());
    assert!(plan["notes"].to_string().contains("--dense-quant q8_0 saves 0.5"), "{}", plan["notes"]);
    fails(command().args(["--dense-quant", "q4_0"]), 2, "expected none or q8_0");
}

#[test]
fn perplexity_measures_the_cost_of_each_change_by_itself() {
    let folder = TempDir::new().unwrap();
    let model = in_floats().file().write(folder.path());
    let text = folder.path().join("text.txt");
    fs::write(&text, "A varve is a layer of sediment that one year leaves.").unwrap();
    let table = |arguments: [&str; 2]| -> Vec<Vec<String>> {
        let table =
            succeeds(Backend::CPU.command("perplexity", &model).arg("--file").arg(&text).args(arguments));
        table.lines().skip(2).map(|line| line.split_whitespace().map(String::from).collect()).collect()
    };
    let rows = table(["--against", "dense-q8_0,fp16"]);
    assert_eq!(rows[1][..2], ["dense-q8_0", &table(["--dense-quant", "q8_0"])[0][1]]);
    assert_ne!(rows[1][1], rows[0][1]);
    assert!(rows[1][3].parse::<f64>().unwrap() < 0.05, "{rows:?}");
    assert_eq!(rows[2][1], rows[0][1]);
}
