//! The layers that a dense model leaves to the CPU when VRAM is short.

use std::sync::LazyLock;

use varve_engine::{Error, Gpu, Hardware, Model, Options, Plan};
use varve_model::testing::Blueprint;

const LAYERS: usize = 24;
const CONTEXT: usize = 1 << 21;
const MIB: u64 = 1 << 20;

/// Its weights are tiny, but each layer's KV takes 1 GiB.
static MODEL: LazyLock<Model> = LazyLock::new(|| {
    Blueprint { layers: LAYERS, context_length: CONTEXT, kv_heads: 2, head_size: 64, ..Blueprint::llama() }
        .model()
});

fn gpu(name: &str, held_mib: u64) -> Gpu {
    let idle: Gpu = name.parse().unwrap();
    Gpu { free_bytes: idle.total_bytes - idle.context_bytes - held_mib * MIB, drives_display: true, ..idle }
}

fn plan(gpus: &[Gpu], choose: impl FnOnce(&mut Options)) -> Result<Plan, Error> {
    let mut hardware = Hardware::typical(8, 64 << 30);
    hardware.gpus = gpus.iter().enumerate().map(|(index, gpu)| Gpu { index, ..gpu.clone() }).collect();
    let mut options = Options::default();
    options.plan.max_context = Some(CONTEXT);
    choose(&mut options);
    varve_engine::plan(MODEL.clone(), &hardware, &options)
}

#[test]
fn the_cpu_gets_the_first_layers_and_as_few_as_possible() {
    let gpus = [gpu("rtx3060", 1536)];
    let planned = plan(&gpus, |_| {}).unwrap();
    let on_cpu = planned.cpu_layers();
    let stages: Vec<_> =
        planned.stages.iter().map(|stage| (stage.spec.layers.clone(), stage.gpu.is_some())).collect();
    assert_eq!(stages, [(0..on_cpu, false), (on_cpu..LAYERS, true)]);
    assert!(planned.cpu_weight_bytes > 0 && planned.cpu_state_bytes >= on_cpu as u64 * 1024 * MIB);
    assert!(planned.notes[0].contains("layers run on the CPU; all fit with --max-context 131072"));

    let fewer = plan(&gpus, |options| options.plan.cpu_layers = Some(on_cpu - 1)).unwrap_err().to_string();
    assert!(fewer.contains("VRAM is") && fewer.ends_with("--cpu-layers auto"), "{fewer}");
    let more = plan(&gpus, |options| options.plan.cpu_layers = Some(on_cpu + 1)).unwrap();
    assert_eq!(more.cpu_layers(), on_cpu + 1);
    assert!(more.predicted.decode_tok_s < planned.predicted.decode_tok_s);
    let all = plan(&gpus, |options| options.plan.cpu_layers = Some(LAYERS)).unwrap_err().to_string();
    assert!(all.contains("--cpu-layers: each GPU needs one"), "{all}");

    let two = plan(&[gpus[0].clone(), gpus[0].clone()], |_| {}).unwrap();
    assert!(two.gpus().count() == 2 && (1..on_cpu).contains(&two.cpu_layers()));
    assert_eq!(plan(&[gpu("rtx5090", 1536)], |_| {}).unwrap().cpu_layers(), 0);
}

#[test]
fn their_number_follows_neither_the_rates_nor_a_desktop_s_usual_needs() {
    let on_cpu = |gpu: Gpu| plan(&[gpu], |_| {}).unwrap().cpu_layers();
    let usual = on_cpu(gpu("rtx3060", 0));
    assert_eq!([700, 1500].map(|held_mib| on_cpu(gpu("rtx3060@x1", held_mib))), [usual; 2]);
    assert!(on_cpu(gpu("rtx3060", 4000)) > usual);
}
