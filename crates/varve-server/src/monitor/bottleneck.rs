//! Names what limits the speed, by the times that were measured in the last busy seconds, in one sentence.

use std::time::Duration;

use varve_engine::{GpuPlan, GpuReading, GpuSelection, Interval, Plan, Replanner, StageWork, Status, Work};

use super::advice::{Adviser, Goal};
use super::report::{Bottleneck, BottleneckKind};

/// Prefill is named as the bottleneck from this share of the time.
const PREFILL_SHARE: f64 = 0.6;
/// The least share of the time for which something other than a device's own work is named.
const NOTABLE_SHARE: f64 = 0.25;
/// In bytes a second. Slower reads that touch no disk come from somewhere else, such as a network or WSL's host.
const MIN_PAGE_CACHE_RATE: f64 = 1e9;

pub struct Evidence<'a> {
    pub plan: &'a Plan,
    pub replanner: &'a Replanner,
    pub status: &'a Status,
    /// The sum of the last busy seconds.
    pub present: &'a Interval,
    pub gpus: &'a [GpuReading],
}

/// A cause, and what would help, if anything.
type Finding = (BottleneckKind, String, Option<String>);

pub fn find(evidence: &Evidence) -> Bottleneck {
    let rules = [spill, waiting, idle, heat, no_gpu, longest_wait, cpu_layers, prefill];
    let (kind, cause, remedy) =
        rules.iter().find_map(|rule| rule(evidence)).unwrap_or_else(|| gpus(evidence));
    let remedy = remedy.unwrap_or_else(|| "the planner finds no option that would help".into());
    Bottleneck { kind, sentence: format!("{cause}; {remedy}.") }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.min(1.0))
}

/// Returns 0 if `whole` is 0.
fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

impl Evidence<'_> {
    fn adviser(&self) -> Adviser<'_> {
        Adviser { plan: self.plan, replanner: self.replanner }
    }

    fn prefill_share(&self) -> f64 {
        let Interval { decode, prompt, .. } = self.present;
        prompt.step_time.div_duration_f64(prompt.step_time + decode.step_time)
    }

    /// The phase that the sentence is about, with its name and its speed.
    fn main_phase(&self) -> (&Work, &'static str, Goal) {
        let Interval { decode, prompt, .. } = self.present;
        if self.prefill_share() >= PREFILL_SHARE {
            (prompt, "prefill", Goal::Prefill(prompt.longest_prefill))
        } else {
            (decode, "decode", Goal::Decode)
        }
    }

    /// Pairs each stage on a GPU with its entry in a list of all stages.
    fn on_gpus<'b, T>(&'b self, of_stages: &'b [T]) -> impl Iterator<Item = (&'b GpuPlan, &'b T)> {
        self.plan.stages.iter().zip(of_stages).filter_map(|(stage, entry)| Some((stage.gpu.as_ref()?, entry)))
    }

    /// The GPU that has spent the most time on `work`, and that time.
    fn busiest_gpu(&self, work: &Work) -> (usize, Duration) {
        let busy = |index: usize| {
            let stages = self.on_gpus(&work.stages).filter(|(gpu, _)| gpu.index == index);
            (index, stages.map(|(_, stage)| stage.busy).sum())
        };
        self.plan.gpus().map(|gpu| busy(gpu.index)).max_by_key(|&(_, time)| time).unwrap_or_default()
    }

    /// The kernel that fetches KV blocks is not timed. This is their bytes at each link's measured rate.
    fn kv_wait(&self, work: &Work) -> Duration {
        let seconds = self.on_gpus(&work.stats.stages).filter_map(|(stage, counters)| {
            let gpu = self.replanner.hardware.gpus.iter().find(|gpu| gpu.index == stage.index)?;
            Some(counters.kv.ram_bytes as f64 / gpu.rates.pcie_bytes_per_s)
        });
        Duration::try_from_secs_f64(seconds.sum()).unwrap_or_default()
    }

    /// Where the reads of the file were served.
    fn file_source(&self) -> &'static str {
        let Interval { decode, prompt, disk_bytes, .. } = self.present;
        let mut tiers = decode.of_all_stages().tiers;
        tiers += prompt.of_all_stages().tiers;
        let is_quick = tiers.file_bytes as f64 >= MIN_PAGE_CACHE_RATE * tiers.file_wait.as_secs_f64();
        match disk_bytes {
            Some(bytes) if 2 * bytes >= tiers.file_bytes => "the SSD",
            Some(_) if is_quick => "the page cache",
            _ => "the model's file",
        }
    }
}

/// This comes first, since it makes every step several times slower, and so causes the other findings.
fn spill(evidence: &Evidence) -> Option<Finding> {
    let spilled = |gpu: &GpuReading| Some((gpu.index, gpu.sensors.spilled_bytes.filter(|&bytes| bytes > 0)?));
    let (gpu, bytes) = evidence.gpus.iter().find_map(spilled)?;
    let cause =
        format!("{} MiB of GPU {gpu}'s memory have spilled to shared memory", bytes.div_ceil(1 << 20));
    let restart =
        evidence.adviser().larger_reserve(gpu, bytes).map(|it| format!(", or start again with {it}"));
    let remedy = format!("close other programs that use it{}", restart.unwrap_or_default());
    Some((BottleneckKind::Spill, cause, Some(remedy)))
}

/// A request that has a free slot and pages only waits for a step to end, which is no finding of its own.
fn waiting(evidence: &Evidence) -> Option<Finding> {
    let Status { slots, queued, lacks_pages, .. } = evidence.status;
    let requests = slots.iter().flatten().count() + queued;
    let adviser = evidence.adviser();
    let (count, what, remedy) = if *lacks_pages {
        (*queued, "KV pages", adviser.more_pages())
    } else if requests > slots.len() {
        (requests - slots.len(), "a free slot", adviser.best(Goal::Clients, adviser.more_slots(requests)))
    } else {
        return None;
    };
    let who = if count == 1 { "1 request waits".to_owned() } else { format!("{count} requests wait") };
    Some((BottleneckKind::Queue, format!("{who} for {what}"), remedy))
}

fn idle(Evidence { present, status, .. }: &Evidence) -> Option<Finding> {
    let (cause, next) = match status.slots.iter().any(Option::is_some) {
        true => ("The first step is running", "its end"),
        false => ("Nothing has run since the model was loaded", "a request"),
    };
    (present.decode.tokens + present.prompt.tokens == 0).then(|| {
        (BottleneckKind::Idle, cause.into(), Some(format!("{next} will show what limits the speed")))
    })
}

fn heat(evidence: &Evidence) -> Option<Finding> {
    let gpu = evidence.gpus.iter().find(|gpu| gpu.sensors.is_too_hot)?.index;
    let cause = format!("GPU {gpu} is so hot that it has lowered its clocks");
    Some((BottleneckKind::Heat, cause, Some("it needs better cooling".into())))
}

fn longest_wait(evidence: &Evidence) -> Option<Finding> {
    let (work, phase, goal) = evidence.main_phase();
    let StageWork { busy, tiers } = work.of_all_stages();
    // Misses are served over PCIe and on the CPU at once. The CPU's wait is only what it takes beyond that.
    let uses = work.stats.total.experts;
    let is_pcie = tiers.pcie_wait > tiers.cpu_wait;
    let misses = if is_pcie { BottleneckKind::Pcie } else { BottleneckKind::Cpu };
    let waits = [
        (BottleneckKind::File, tiers.file_wait),
        (misses, tiers.pcie_wait + tiers.cpu_wait),
        (BottleneckKind::Kv, evidence.kv_wait(work)),
        (BottleneckKind::Host, work.step_time.saturating_sub(busy)),
    ];
    let (kind, wait) = waits.into_iter().max_by_key(|&(_, wait)| wait)?;
    // Stages that overlap are busy for longer than the clock runs.
    let time =
        Some(wait.div_duration_f64(work.step_time.max(busy))).filter(|&share| share >= NOTABLE_SHARE)?;
    let time = format!("{} of {phase}'s time", percent(time));

    let adviser = evidence.adviser();
    let (cause, remedy) = match kind {
        BottleneckKind::File => (
            format!("Waiting for experts from {} takes {time}", evidence.file_source()),
            adviser.best(goal, adviser.fewer_misses().into_iter().chain(adviser.more_ram())),
        ),
        BottleneckKind::Pcie | BottleneckKind::Cpu => {
            let missed = percent(share(uses.total() - uses.vram, uses.total()));
            let route = if is_pcie { "PCIe" } else { "the CPU" };
            (
                format!(
                    "{missed} of expert uses miss VRAM, and waiting for them, mostly for {route}, takes {time}"
                ),
                adviser.best(goal, adviser.fewer_misses()),
            )
        }
        BottleneckKind::Kv => (
            format!("Fetching KV blocks from RAM takes an estimated {time}"),
            adviser.best(goal, adviser.more_resident_kv()),
        ),
        _ => (
            format!("The host's work between steps takes {time}"),
            Some("look for a busy CPU, a slow disk under the model, or a complex output schema".into()),
        ),
    };
    Some((kind, cause, remedy))
}

fn no_gpu(evidence: &Evidence) -> Option<Finding> {
    if evidence.plan.gpus().next().is_some() {
        return None;
    }
    let threads = evidence.plan.threads;
    let cause =
        format!("The CPU does all the work, on {threads} thread{}", if threads == 1 { "" } else { "s" });
    let adviser = evidence.adviser();
    let why = match evidence.replanner.options.gpus {
        GpuSelection::None => "--gpu none keeps it off any GPU",
        _ => "no GPU is in use, and varve doctor says why",
    };
    let remedy = adviser.best(evidence.main_phase().2, [adviser.more_threads()]);
    Some((BottleneckKind::Cpu, cause, remedy.or(Some(why.into()))))
}

fn cpu_layers(evidence: &Evidence) -> Option<Finding> {
    let (work, phase, goal) = evidence.main_phase();
    let layers = match evidence.plan.cpu_layers() {
        0 => return None,
        1 => "1 layer on the CPU takes".to_owned(),
        count => format!("{count} layers on the CPU take"),
    };
    let share = work.stages.first()?.busy.div_duration_f64(work.step_time);
    let adviser = evidence.adviser();
    (share >= NOTABLE_SHARE).then(|| {
        let cause = format!("{layers} {} of {phase}'s time", percent(share));
        (BottleneckKind::Cpu, cause, adviser.best(goal, adviser.fewer_cpu_layers()))
    })
}

fn prefill(evidence: &Evidence) -> Option<Finding> {
    let (work, _, goal @ Goal::Prefill(tokens)) = evidence.main_phase() else { return None };
    let mut cause = format!("Prefill takes {} of the time", percent(evidence.prefill_share()));
    if evidence.gpus.len() > 1 {
        let (gpu, busy) = evidence.busiest_gpu(work);
        cause += &format!(
            ", and GPU {gpu} is busy for {} of that",
            percent(busy.div_duration_f64(work.step_time))
        );
    }
    let adviser = evidence.adviser();
    let changes = adviser.fewer_misses().into_iter().chain(adviser.better_split());
    Some((BottleneckKind::Prefill, cause, adviser.best(goal, changes.chain(adviser.larger_steps(tokens)))))
}

fn gpus(evidence: &Evidence) -> Finding {
    let work = &evidence.present.decode;
    let (gpu, _) = evidence.busiest_gpu(work);
    let uses = work.stats.total.experts;
    let hits = match uses.total() {
        // A dense model.
        0 => String::new(),
        all => format!(", with {} of expert uses in VRAM", percent(share(uses.vram, all))),
    };
    let adviser = evidence.adviser();
    let changes = adviser.fewer_misses().into_iter().chain(adviser.better_split());
    let remedy = adviser.best(Goal::Decode, changes.chain([adviser.drafts()]));
    (BottleneckKind::Gpu, format!("GPU {gpu}'s own work takes the most time{hits}"), remedy)
}
