//! Finds the change of one option that would help. Each is put to the planner, so none is advised that a start would
//! refuse, or from which the cost model expects nothing.

use std::sync::Arc;

use varve_engine::{GpuSelection, MAX_DECODE_ROWS, Plan, PlanOptions, RamBudget, Replanner};

/// The least factor in speed for which an option is advised.
const NOTABLE_GAIN: f64 = 1.05;

/// The speed that is to rise.
#[derive(Clone, Copy)]
pub enum Goal {
    Decode,
    /// Of prompts of up to this many tokens.
    Prefill(usize),
    /// Decode of all slots together.
    Clients,
}

impl Goal {
    fn speed(self, Plan { predicted, .. }: &Plan) -> f64 {
        match self {
            Goal::Decode => predicted.drafted_tok_s.unwrap_or(predicted.decode_tok_s),
            Goal::Prefill(tokens) if tokens <= predicted.short_prompt_tokens => predicted.short_prompt_tok_s,
            Goal::Prefill(tokens) if tokens <= predicted.prompt_tokens => predicted.prompt_tok_s,
            Goal::Prefill(_) => predicted.long_prompt_tok_s,
            Goal::Clients => predicted.clients_tok_s,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Goal::Decode => "decode",
            Goal::Prefill(_) => "prefill",
            Goal::Clients => "decode of all clients together",
        }
    }
}

/// Other options, and the words that give them.
pub struct Change {
    words: String,
    options: PlanOptions,
}

#[derive(Clone, Copy)]
pub struct Adviser<'a> {
    pub plan: &'a Plan,
    pub replanner: &'a Replanner,
}

impl Adviser<'_> {
    fn change(self, words: impl Into<String>, apply: impl FnOnce(&mut PlanOptions)) -> Change {
        let mut options = self.replanner.options.clone();
        apply(&mut options);
        Change { words: words.into(), options }
    }

    /// `None` if it changes nothing, is refused, or would cost context without saying so.
    fn plan_with(self, change: &Change) -> Option<Arc<Plan>> {
        let plan =
            (change.options != self.replanner.options).then(|| self.replanner.plan(&change.options))??;
        let names_context = change.options.max_context != self.replanner.options.max_context;
        (names_context || plan.max_context() >= self.plan.max_context()).then_some(plan)
    }

    /// A clause on the best of the `changes`, if it is worth a restart.
    pub fn best(self, goal: Goal, changes: impl IntoIterator<Item = Change>) -> Option<String> {
        let gain =
            |change: Change| Some((goal.speed(&*self.plan_with(&change)?) / goal.speed(self.plan), change));
        let (gain, change) = changes.into_iter().filter_map(gain).max_by(|a, b| a.0.total_cmp(&b.0))?;
        let percent = 100.0 * (gain - 1.0);
        (gain >= NOTABLE_GAIN)
            .then(|| format!("{} is estimated to make {} {percent:.0}% faster", change.words, goal.name()))
    }

    /// Room for `requests` at once. Rounding up keeps the number of plans small while the queue's length varies.
    pub fn more_slots(self, requests: usize) -> Vec<Change> {
        let slots = self.plan.stages[0].spec.sequences;
        let counts = [requests.next_power_of_two(), (slots + 1).next_power_of_two()];
        let change = |count: usize| self.change(format!("--batch {count}"), |it| it.batch = Some(count));
        counts
            .into_iter()
            .map(|count| count.min(MAX_DECODE_ROWS))
            .filter(|&count| count > slots)
            .map(change)
            .collect()
    }

    /// A clause on a larger pool of KV pages, if that fits and leaves a single request its speed.
    pub fn more_pages(self) -> Option<String> {
        let tokens = 2 * self.plan.kv_tokens();
        let change = self.change(format!("--kv-tokens {tokens}"), |it| it.kv_tokens = Some(tokens));
        let turn_seconds = self.plan_with(&change)?.predicted.turn_seconds;
        (turn_seconds <= NOTABLE_GAIN * self.plan.predicted.turn_seconds)
            .then(|| format!("{} would have room for more at once", change.words))
    }

    /// The option that leaves other programs `bytes` more of the VRAM, if the model still fits.
    pub fn larger_reserve(self, gpu: usize, bytes: u64) -> Option<String> {
        let free_bytes = self.replanner.hardware.gpus.iter().find(|it| it.index == gpu)?.free_bytes;
        let held_bytes: u64 = self.plan.gpus().filter(|it| it.index == gpu).map(|it| it.vram_bytes).sum();
        let mib = (free_bytes.saturating_sub(held_bytes) + bytes).div_ceil(1 << 20).next_multiple_of(256);
        let change = self.change(format!("--vram-reserve-mib {mib}"), |it| it.vram_reserve_mib = Some(mib));
        self.replanner.plan(&change.options).map(|_| change.words)
    }

    /// The RAM that the planner would take by itself. It is given as a number, which also overrides `--mmap-experts`.
    pub fn more_ram(self) -> Option<Change> {
        let own = self.plan_with(&self.change("", |it| it.ram_budget = RamBudget::Auto))?;
        let bytes: u64 = own.gpus().map(|stage| stage.ram_bytes).sum();
        let gib = (10.0 * bytes as f64 / f64::from(1 << 30)).ceil() / 10.0;
        Some(self.change(format!("--resident-budget-gib {gib}"), |it| it.ram_budget = RamBudget::Gib(gib)))
    }

    /// The ways to fewer or cheaper misses of the expert cache.
    pub fn fewer_misses(self) -> Vec<Change> {
        vec![
            self.change("--expert-cache auto", |it| it.expert_cache = None),
            self.change("a start without --vram-limit-mib", |it| it.vram_limit_mib.clear()),
            self.change("a start without --vram-reserve-mib", |it| it.vram_reserve_mib = None),
            self.change("--pcie-frac auto", |it| it.pcie_frac = None),
            self.change("--prefetch auto", |it| it.prefetch = None),
            self.more_threads(),
        ]
    }

    /// The ways to fit more layers on the GPUs. Their KV competes with them, so half the context is among these.
    pub fn fewer_cpu_layers(self) -> Vec<Change> {
        let tokens = self.plan.max_context() / 2;
        let mut changes = self.fewer_misses();
        changes.push(self.change("--cpu-layers auto", |it| it.cpu_layers = None));
        changes.push(self.change(format!("--max-context {tokens}"), |it| it.max_context = Some(tokens)));
        changes
    }

    pub fn more_threads(self) -> Change {
        self.change("--threads auto", |it| it.threads = None)
    }

    pub fn more_resident_kv(self) -> Vec<Change> {
        vec![
            self.change("--kv-resident auto", |it| it.kv_resident = None),
            self.change("--kv-resident 0", |it| it.kv_resident = Some(0)),
        ]
    }

    /// Nothing, if prompts of `tokens` tokens fit one step already.
    pub fn larger_steps(self, tokens: usize) -> Option<Change> {
        let change = self.change("--prefill auto", |it| it.prefill = None);
        (tokens > self.plan.stages[0].spec.prefill_rows).then_some(change)
    }

    pub fn better_split(self) -> Vec<Change> {
        vec![
            self.change("--layer-split auto", |it| it.layer_split.clear()),
            self.change("--gpu auto", |it| it.gpus = GpuSelection::Auto),
        ]
    }

    pub fn drafts(self) -> Change {
        self.change("--spec auto", |it| it.window = None)
    }
}
