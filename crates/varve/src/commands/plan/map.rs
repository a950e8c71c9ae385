//! A plan for people: what lies where, how fast it is expected to run, and why.

use std::fmt::{Display, Formatter, Result};

use indicatif::HumanCount;
use varve_engine::{GpuPlan, Hardware, Plan};

use crate::console::roughly;
use crate::system_info::GIB;

/// Characters of a bar for all of a place.
const BAR_WIDTH: usize = 20;
const MIN_SHOWN_BYTES: u64 = 50 << 20;

pub struct Map<'a> {
    pub name: &'a str,
    /// Whether the tensors are the catalogue's guess.
    pub is_estimate: bool,
    pub hardware: &'a Hardware,
    pub plan: &'a Plan,
}

/// Something in a place: its name, its bytes and a remark.
type MapRow = (&'static str, u64, String);

fn count(number: usize) -> HumanCount {
    HumanCount(number as u64)
}

/// Tiny parts are left out.
fn write_tier(out: &mut Formatter, title: &str, parts: &[MapRow]) -> Result {
    let total: u64 = parts.iter().map(|part| part.1).sum();
    if total > 0 {
        writeln!(out, "\n{title}: {:.1} GiB", total as f64 / GIB)?;
    }
    for (name, bytes, remark) in parts.iter().filter(|part| part.1 > MIN_SHOWN_BYTES.min(total / 100)) {
        let bar = "█".repeat(((*bytes as f64 / total as f64 * BAR_WIDTH as f64).round() as usize).max(1));
        let line = format!("  {name:20}{:6.1}  {bar:BAR_WIDTH$}  {remark}", *bytes as f64 / GIB);
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

impl Map<'_> {
    fn gpus(&self, out: &mut Formatter) -> Result {
        for (layers, gpu) in
            self.plan.stages.iter().filter_map(|stage| Some((&stage.spec.layers, stage.gpu.as_ref()?)))
        {
            let offered = self.hardware.gpus.iter().find(|offered| offered.index == gpu.index);
            let pcie = offered.map_or(0.0, |gpu| gpu.rates.pcie_bytes_per_s / 1e9);
            let GpuPlan { index, name, dense_bytes, state_bytes, slot_bytes, .. } = gpu;
            let slots = count(gpu.expert_slots);
            let experts = count(gpu.experts);
            let percent = 100.0 * gpu.hit_rate;
            let rest = gpu.vram_bytes + gpu.context_bytes - dense_bytes - state_bytes - gpu.arena_bytes;
            let shared = match gpu.shared_slots {
                0 => String::new(),
                slots => format!("holds {} of those experts until it is needed", count(slots)),
            };
            let parts = [
                (
                    "expert cache",
                    *slot_bytes,
                    format!("{slots} of {experts} experts, about {percent:.0}% of their uses"),
                ),
                ("dense weights", *dense_bytes, String::new()),
                ("KV and state", *state_bytes, shared),
                ("prefill scratch", gpu.arena_bytes - slot_bytes, String::new()),
                ("driver and tables", rest, String::new()),
            ];
            let first = layers.start;
            let last = layers.end - 1;
            write_tier(
                out,
                &format!("GPU {index}, {name}, {pcie:.1} GB/s PCIe link, layers {first} to {last}"),
                &parts,
            )?;
        }
        Ok(())
    }

    fn host(&self, out: &mut Formatter) -> Result {
        let sum = |bytes: fn(&GpuPlan) -> u64| self.plan.gpus().map(bytes).sum();
        let reader = match self.plan.gpus().next() {
            Some(_) => format!("the CPU's {} layers", self.plan.cpu_layers()),
            None => "the CPU".to_owned(),
        };
        let in_ram = [
            ("weights", self.plan.cpu_weight_bytes, format!("in the page cache, for {reader}")),
            ("KV and state", self.plan.cpu_state_bytes, "once every page is in use".to_owned()),
            ("experts", sum(|gpu| gpu.ram_bytes), String::new()),
            ("vision encoder", sum(|gpu| gpu.host_vision_encoder_bytes), String::new()),
            ("streamed KV", sum(|gpu| gpu.host_kv_bytes), "pinned".to_owned()),
            ("conversations", self.plan.conversation_bytes, "once the cache is full".to_owned()),
        ];
        write_tier(out, "RAM", &in_ram)?;
        let on_disk = [
            ("experts", sum(|gpu| gpu.file_bytes), "the coldest, read when they are used".to_owned()),
            ("lookup tables", self.plan.table_bytes, "a token reads a few rows".to_owned()),
        ];
        write_tier(out, "SSD", &on_disk)
    }

    fn speeds(&self, out: &mut Formatter) -> Result {
        let predicted = &self.plan.predicted;
        let mut rows = vec![("decode".to_owned(), predicted.decode_tok_s)];
        rows.extend(predicted.drafted_tok_s.map(|rate| ("with drafts".to_owned(), rate)));
        if predicted.clients > 1 {
            rows.push((format!("{} clients, in total", predicted.clients), predicted.clients_tok_s));
        }
        let prompts = [
            (predicted.short_prompt_tokens, predicted.short_prompt_tok_s),
            (predicted.prompt_tokens, predicted.prompt_tok_s),
            (predicted.long_prompt_tokens, predicted.long_prompt_tok_s),
        ];
        rows.extend(prompts.map(|(tokens, rate)| (format!("prefill of {}", count(tokens)), rate)));
        rows.dedup();
        writeln!(out, "\nEstimated speed")?;
        rows.iter().try_for_each(|(what, rate)| writeln!(out, "  {what:20}{:>6}  tok/s", roughly(*rate)))
    }
}

impl Display for Map<'_> {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let spec = &self.plan.stages[0].spec;
        write!(out, "{}: a context of up to {} tokens", self.name, count(spec.max_context))?;
        match spec.sequences {
            1 => writeln!(out, ", for one client at a time")?,
            clients => {
                writeln!(out, "; {clients} clients share {} tokens of KV", count(self.plan.kv_tokens()))?
            }
        }
        if self.is_estimate {
            writeln!(out, "It is not downloaded, so its sizes are estimates.")?;
        }
        self.gpus(out)?;
        self.host(out)?;
        self.speeds(out)?;
        for (title, lines) in [("Why", &self.plan.reasons), ("Notes", &self.plan.notes)] {
            if !lines.is_empty() {
                writeln!(out, "\n{title}\n  {}", lines.join("\n  "))?;
            }
        }
        Ok(())
    }
}
