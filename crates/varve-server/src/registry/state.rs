//! What each model is doing and who waits for it, and from that, what is to be done next. Nothing here blocks.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;
use varve_engine::{Engine, Interval, KEPT_INTERVALS, Loading, Suspended};

use super::Description;
use crate::error::ApiResult;
use crate::served_model::ServedModel;

/// A model that was opened without being loaded, as to count tokens, stays open for so long after its last request.
const OPEN_FOR: Duration = Duration::from_secs(300);
/// The most such models. Each holds its vocabulary in RAM.
const MAX_ONLY_OPEN: usize = 2;

/// Numbers the requests in the order of their arrival.
pub type Ticket = u64;

#[derive(Clone, Default)]
pub enum Phase {
    /// The next request loads it.
    #[default]
    Unloaded,
    Loading(Loading),
    Loaded(Arc<Engine>),
    /// The engine has failed, and is about to be unloaded.
    Broken(Arc<Engine>),
    /// The engine is stopping, and still holds memory.
    Unloading,
}

impl Phase {
    pub const STARTING: Phase = Phase::Loading(Loading { task: "starting", done: 0, total: 0 });
}

/// A request that waits for its model's engine.
pub struct Waiter {
    pub ticket: Ticket,
    /// False if the model is only to be loaded.
    pub is_request: bool,
    pub served: Arc<ServedModel>,
    pub grant: oneshot::Sender<ApiResult<Weak<Engine>>>,
}

pub struct KeptOpen {
    pub _served: Arc<ServedModel>,
    /// When it is closed at the latest. `None` once the model has been loaded.
    pub until: Option<Instant>,
}

/// One model that the server offers.
pub struct Entry {
    /// Empty for a model that goes by its file's name, until that is opened.
    pub name: String,
    /// The name in its file, once that has been opened.
    pub file_name: Option<String>,
    pub phase: Phase,
    /// Its open files, for as long as a request or `kept_open` holds them.
    pub served: Weak<ServedModel>,
    /// Spares the next request or swap reading the vocabulary again, until the user unloads the model or a load fails.
    pub kept_open: Option<KeptOpen>,
    /// Its conversations, after it has made room for another model.
    pub suspended: Option<Suspended>,
    pub description: Option<Description>,
    /// Why the last attempt to open or load it failed.
    pub failure: Option<String>,
    pub loads: u64,
    /// The last work of its earlier engines, so that a monitor's charts outlast an unload.
    pub past_work: Vec<Interval>,
    /// Requests that wait for its files to be opened.
    pub opening: usize,
    pub waiting: VecDeque<Waiter>,
    /// The requests that have been given its engine.
    pub running: HashSet<Ticket>,
    pub last_used: Instant,
    idle_unload: Option<Duration>,
    /// Those who have asked to unload it, and are told when that is done.
    pub unloaders: Vec<oneshot::Sender<()>>,
}

impl Entry {
    pub fn new(name: String, idle_unload: Option<Duration>) -> Self {
        Entry {
            name,
            file_name: None,
            phase: Phase::Unloaded,
            served: Weak::new(),
            kept_open: None,
            suspended: None,
            description: None,
            failure: None,
            loads: 0,
            past_work: Vec::new(),
            opening: 0,
            waiting: VecDeque::new(),
            running: HashSet::new(),
            last_used: Instant::now(),
            idle_unload,
            unloaders: Vec::new(),
        }
    }

    pub fn engine(&self) -> Option<&Arc<Engine>> {
        if let Phase::Loaded(engine) = &self.phase { Some(engine) } else { None }
    }

    fn closing_time(&self) -> Option<Instant> {
        self.kept_open.as_ref()?.until
    }

    fn is_busy(&self) -> bool {
        !self.running.is_empty()
    }

    /// Takes the engine out, if there is one, to be stopped.
    pub fn take_engine(&mut self) -> Option<Arc<Engine>> {
        let (Phase::Loaded(engine) | Phase::Broken(engine)) = self.phase.clone() else { return None };
        self.phase = Phase::Unloading;
        self.past_work.extend(engine.intervals());
        self.past_work.drain(..self.past_work.len().saturating_sub(KEPT_INTERVALS));
        Some(engine)
    }

    /// Gives the engine, if it is loaded, to all requests that wait.
    pub fn admit_waiting(&mut self) {
        let Some(engine) = self.engine().map(Arc::downgrade) else { return };
        for Waiter { ticket, grant, .. } in self.waiting.drain(..) {
            self.running.insert(ticket);
            // A request that is just leaving gives its ticket back by itself.
            drop(grant.send(Ok(engine.clone())));
        }
    }

    fn reason_to_unload(&self, now: Instant) -> Option<UnloadReason> {
        if matches!(self.phase, Phase::Broken(_)) {
            Some(UnloadReason::Broken)
        } else if !self.unloaders.is_empty() && !self.is_busy() {
            Some(UnloadReason::Asked)
        } else {
            self.idle_deadline().filter(|&deadline| deadline <= now).map(|_| UnloadReason::Idle)
        }
    }

    /// When `--idle-unload` frees its memory, if it holds any and nobody uses it.
    fn idle_deadline(&self) -> Option<Instant> {
        let holds_memory = self.engine().is_some() || self.suspended.is_some();
        let is_idle = self.running.is_empty() && self.waiting.is_empty();
        self.last_used.checked_add(self.idle_unload.filter(|_| holds_memory && is_idle)?)
    }
}

/// A load that waits for the requests of the models in its way to end.
pub struct Swap {
    model: usize,
    in_the_way: Vec<usize>,
    /// The models that were busy when a plan last found that the idle ones leave too little room. Empty if they did not.
    busy: Vec<usize>,
}

impl Swap {
    /// Whether a new plan might spare the busy models for which it waits.
    fn is_outdated(&self, entries: &[Entry]) -> bool {
        self.busy.is_empty() || self.busy.iter().any(|&index| !entries[index].is_busy())
    }
}

/// What a swap is planned from.
pub struct SwapQuestion {
    pub served: Arc<ServedModel>,
    /// The loaded models in the order in which they make room: the idle ones first, and the least recently used of each
    /// kind.
    pub loaded: Vec<(usize, Arc<Engine>)>,
    pub busy: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnloadReason {
    Asked,
    Idle,
    Broken,
}

/// All that a model is to give up.
pub struct Unload {
    pub index: usize,
    pub reason: UnloadReason,
    pub engine: Option<Arc<Engine>>,
    pub suspended: Option<Suspended>,
    /// Its files are closed only if the user has asked.
    pub kept_open: Option<KeptOpen>,
    pub unloaders: Vec<oneshot::Sender<()>>,
}

pub enum Action {
    Unload(Unload),
    /// Close the files of a model that was only opened.
    Close(KeptOpen),
    /// Find out which models are in the way of one that is wanted.
    PlanSwap(SwapQuestion),
    /// Load this model in place of these engines, each of which comes with its model's index.
    Load(Arc<ServedModel>, Vec<(usize, Arc<Engine>)>),
    /// Nothing, until something changes or this time has come.
    Wait(Option<Instant>),
}

pub struct State {
    pub entries: Vec<Entry>,
    pub swap: Option<Swap>,
    pub last_ticket: Ticket,
}

impl State {
    /// Keeps a model open for the requests that follow, in place of the one that was used longest ago if need be.
    pub fn keep_open(&mut self, served: &Arc<ServedModel>, now: Instant) {
        let entry = &mut self.entries[served.index];
        if entry.kept_open.as_ref().is_some_and(|kept| kept.until.is_none()) {
            return;
        }
        entry.kept_open = Some(KeptOpen { _served: Arc::clone(served), until: Some(now + OPEN_FOR) });
        let mut times: Vec<&mut Instant> =
            self.entries.iter_mut().filter_map(|entry| entry.kept_open.as_mut()?.until.as_mut()).collect();
        times.sort();
        times.into_iter().rev().skip(MAX_ONLY_OPEN).for_each(|until| *until = now);
    }

    /// Admits the requests of every loaded model that is not about to leave. Holding back the others lets the running
    /// ones come to an end, so that a busy model cannot keep another from loading.
    pub fn admit_waiting(&mut self) {
        self.swap.take_if(|swap| self.entries[swap.model].waiting.is_empty());
        for (index, entry) in self.entries.iter_mut().enumerate() {
            let is_in_the_way = self.swap.as_ref().is_some_and(|swap| swap.in_the_way.contains(&index));
            if !is_in_the_way && entry.unloaders.is_empty() {
                entry.admit_waiting();
            }
        }
    }

    /// Chooses what to do, and takes out the engines that are to stop, so that no request can be given them meanwhile.
    /// Models are loaded one at a time, for the request that has waited longest.
    pub fn begin_next_action(&mut self, now: Instant) -> Action {
        for (index, entry) in self.entries.iter_mut().enumerate() {
            if let Some(kept) = entry.kept_open.take_if(|kept| kept.until.is_some_and(|until| until <= now)) {
                return Action::Close(kept);
            }
            let Some(reason) = entry.reason_to_unload(now) else { continue };
            let is_asked = reason == UnloadReason::Asked;
            return Action::Unload(Unload {
                index,
                reason,
                engine: entry.take_engine(),
                suspended: entry.suspended.take(),
                kept_open: entry.kept_open.take_if(|_| is_asked),
                unloaders: if is_asked { std::mem::take(&mut entry.unloaders) } else { Vec::new() },
            });
        }
        if let Some(Swap { model, in_the_way, .. }) =
            self.swap.take_if(|swap| are_idle(&self.entries, &swap.in_the_way))
            && let Some(served) = self.entries[model].waiting.front().map(|it| Arc::clone(&it.served))
        {
            self.entries[model].phase = Phase::STARTING;
            let take = |index: usize| Some((index, self.entries[index].take_engine()?));
            return Action::Load(served, in_the_way.into_iter().filter_map(take).collect());
        }
        let next = match &self.swap {
            Some(swap) => {
                self.entries[swap.model].waiting.front().filter(|_| swap.is_outdated(&self.entries))
            }
            None => {
                let unloaded = self.entries.iter().filter(|entry| entry.engine().is_none());
                unloaded.filter_map(|entry| entry.waiting.front()).min_by_key(|waiter| waiter.ticket)
            }
        };
        match next {
            Some(waiter) => Action::PlanSwap(self.swap_question(Arc::clone(&waiter.served))),
            None => {
                let deadlines = self.entries.iter().flat_map(|it| [it.idle_deadline(), it.closing_time()]);
                Action::Wait(deadlines.flatten().min())
            }
        }
    }

    fn swap_question(&self, served: Arc<ServedModel>) -> SwapQuestion {
        let entries = self.entries.iter().enumerate();
        let mut loaded: Vec<_> =
            entries.filter_map(|(index, it)| Some((index, Arc::clone(it.engine()?)))).collect();
        loaded.sort_by_key(|&(index, _)| (self.entries[index].is_busy(), self.entries[index].last_used));
        let busy = loaded.iter().map(|&(index, _)| index).filter(|&it| self.entries[it].is_busy()).collect();
        SwapQuestion { served, loaded, busy }
    }

    /// Takes the answer to a [`SwapQuestion`] with these `busy` models. A swap that is waiting changes its choice only
    /// for one that lets it begin at once, or two busy models could pass it back and forth for ever.
    pub fn choose_swap(&mut self, model: usize, in_the_way: Vec<usize>, mut busy: Vec<usize>) {
        if !in_the_way.iter().any(|index| busy.contains(index)) {
            busy.clear();
        }
        let earlier = self.swap.take().filter(|_| !are_idle(&self.entries, &in_the_way));
        self.swap =
            Some(Swap { model, in_the_way: earlier.map_or(in_the_way, |swap| swap.in_the_way), busy });
    }
}

fn are_idle(entries: &[Entry], indices: &[usize]) -> bool {
    !indices.iter().any(|&index| entries[index].is_busy())
}
