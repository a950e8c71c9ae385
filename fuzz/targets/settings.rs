//! A settings file, varve's or Strata's, through to each model's options and a plan.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Value, json};
use varve_engine::{Model, Options};
use varve_fuzz::{TWO_GPUS, is_new, json::mutate, pc_with, scratch, shrunk, use_scratch_home, write_seeds};
use varve_model::testing::Blueprint;

const OWN: [&str; 6] = [
    "model = 'm.gguf'\nmax-context = '1k'\ngpu = [0, 1]\nport = 81\napi-key = ['a', 'b']\nlayer-split = 1\nbatch = 2\n",
    "\u{feff}Model = \"~/m\"\r\nkv = 'int8' # Note\r\nKV_RESIDENT = 256\r\npcie-frac = 0.5\r\nresident-experts = true\r\n",
    "model = 'granite'\nrope-scaling = 'yarn'\nrope-scale = 2.5\nvram-limit-mib = [4000]\nspec = 3\nprefill = 64\n",
    "version = 1\nmodel = ['a.gguf', 3.10]\nmodels-max = 1\nmtp = 'o/r'\n[models.'a.gguf']\ncpu-layers = 1\n[models.b]\n\
     model = 'hf.co/o/r:Q4_0'\ndense-quant = 'q8_0'\ntemperature = 0.5\n",
    "wait-on-host = true\nkernel-generation = 61\npin-limit-mib = 300\nmodels = { granite = { batch = 2 }, 'o/r' = {} }\n",
    "models.a.model = '~/m.gguf'\nmodels.a.gpu = 'spread'\nmodels.B.model = '~/m.gguf'\nmodels.B.vision = true\n",
];

static STRATA: LazyLock<Value> = LazyLock::new(|| {
    let flags = |line: &str| json!(format!("--serve --native m.gguf {line}").split(' ').collect::<Vec<_>>());
    json!([
        {"args": flags("--prefill auto:512 --slots 2 --split-device 1 --layer-split 1 --pack p"), "cwd": "~", "gpu": "1,0"},
        {"args": flags("--max-context 900 --kv-tokens 2000 --kv-resident 256 --kv k8v4 --batch-groups 2"), "parallel": 4},
        {"args": flags("--expert-cache 2 --pcie-frac 0.5 --resident-budget-gib 0.5 --pool-workers 3 --mtp f --spec 4")},
        {"args": flags("--vram-limit-mib 3000 --vram-reserve-mib 100 --conversation-cache-mib 10 --spec-min-p 0.5")},
        {"args": flags("--rope-scaling yarn --rope-scale 2 --yarn-beta-fast 32 --image-min-tokens 4"), "sampling": {}},
        {
            "args": flags("--mmap-experts"), "port": 80, "host": "::", "api_key": "k", "model_name": "n", "exe": "e",
            "layer_split": "auto", "reasoning_effort": "low", "reasoning_budget_tokens": 9, "cors_origins": ["*"],
            "allowed_hosts": ["h"], "idle_unload_s": 5, "slot_save_path": "s", "fit_max_tokens": false,
            "vision": {"mmproj": "v.gguf", "max_tokens": 70, "gpu": false},
        },
    ])
});

static MODEL: LazyLock<Model> =
    LazyLock::new(|| Blueprint { draft_head: true, images: true, ..shrunk(Blueprint::qwen4exp()) }.model());

fn options(data: &[u8]) -> Option<Vec<Options>> {
    let path = scratch("settings").join("settings");
    fs::write(&path, data).unwrap();
    varve::fuzzing::options(&path).inspect_err(|error| drop(format!("{error:#}"))).ok()
}

fn init() {
    use_scratch_home();
    let mut seeds: Vec<_> =
        STRATA.as_array().unwrap().iter().map(|file| file.to_string().into_bytes()).collect();
    seeds.extend(OWN.map(Vec::from));
    seeds.push(OWN[1].encode_utf16().flat_map(u16::to_le_bytes).collect());
    seeds.iter().for_each(|seed| assert!(options(seed).is_some(), "{}", seed.escape_ascii()));
    write_seeds("settings", seeds);
}

fuzz_target!(init: init(), |data: &[u8]| {
    for mut options in options(data).unwrap_or_default() {
        // No file that the input names is opened.
        (options.model.mtp, options.model.mmproj, options.model.vision, options.machine.conversation_dir) = (None, None, false, None);
        if is_new(format!("{options:?}")) {
            let _ = varve_engine::plan(MODEL.clone(), &pc_with(TWO_GPUS), &options);
        }
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate(data, size, max_size, seed, &STRATA)
});
