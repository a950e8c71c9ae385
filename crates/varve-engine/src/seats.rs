//! Which sequences run: admission, growth, and making way when the KV pages run out.

use std::collections::VecDeque;

use varve_device::{PAGE_TOKENS, StageSpec};

use crate::cache::{Cache, Holding, Marks, Tenancy};
use crate::sequence::Sequence;
use crate::{Error, Status};

/// A sequence that is running.
pub struct Seat {
    pub tenancy: Tenancy,
    pub marks: Marks,
    pub sequence: Sequence,
}

struct Waiting {
    sequence: Sequence,
    /// What it had when it made way for older ones.
    paused: Option<(Holding, Marks)>,
}

pub struct Seats {
    /// In the order of arrival.
    pub running: Vec<Seat>,
    pub cache: Cache,
    /// In the same order.
    waiting: VecDeque<Waiting>,
    arrivals: u64,
    slots: usize,
    pages: usize,
}

impl Seats {
    pub fn new(spec: &StageSpec, cache: Cache) -> Self {
        Seats {
            running: Vec::new(),
            cache,
            waiting: VecDeque::new(),
            arrivals: 0,
            slots: spec.sequences,
            pages: spec.pages,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn enqueue(&mut self, sequences: Vec<Sequence>) {
        for mut sequence in sequences {
            self.arrivals += 1;
            sequence.arrival = self.arrivals;
            self.waiting.push_back(Waiting { sequence, paused: None });
        }
    }

    /// Gives every running sequence the pages for its next step. False if there are too few.
    pub fn grow(&mut self) -> bool {
        self.running.iter_mut().all(|seat| self.cache.grow(&mut seat.tenancy, seat.sequence.reach()))
    }

    /// Sends the youngest sequence back to the queue, with its state. It may have no rows in flight.
    pub fn pause_youngest(&mut self) {
        if let Some(Seat { tenancy, marks, sequence }) = self.running.pop() {
            let holding = self.cache.vacate(tenancy, sequence.completed);
            let place = self.waiting.partition_point(|other| other.sequence.arrival < sequence.arrival);
            self.waiting.insert(place, Waiting { sequence, paused: Some((holding, marks)) });
        }
    }

    /// Starts as many waiting sequences as have a slot and pages for their prompt.
    pub fn admit(&mut self) {
        let mut place = 0;
        while self.running.len() < self.slots && place < self.waiting.len() {
            if (place == 0 || self.may_pass(place)) && self.admit_from(place) {
                continue;
            }
            place += 1;
        }
    }

    /// Starts the first in the queue if all that run have passed it. False if they have grown into its room.
    pub fn admit_passed(&mut self) -> bool {
        let pair = self.waiting.front().zip(self.running.first());
        let is_passed = pair.is_some_and(|(first, oldest)| first.sequence.arrival < oldest.sequence.arrival);
        !is_passed || self.running.len() < self.slots && self.admit_from(0)
    }

    fn admit_from(&mut self, place: usize) -> bool {
        let Some(seat) = self.seat(place) else { return false };
        let older = self.running.partition_point(|other| other.sequence.arrival < seat.sequence.arrival);
        self.running.insert(older, seat);
        true
    }

    /// Whether the waiting sequence at `place` may start before the first in the queue. It must fit now, and leave
    /// the first one room to start once the sequences that are older than that have ended.
    fn may_pass(&self, place: usize) -> bool {
        let pages = |sequence: &Sequence| sequence.reach().div_ceil(PAGE_TOKENS);
        let first = &self.waiting[0].sequence;
        let candidate = &self.waiting[place].sequence;
        // Each preempted sequence keeps its state in RAM. Once there are many, only a sequence that cannot outgrow
        // the free pages may start, since any other would soon add to them.
        let preempted = self.waiting.iter().take(place).filter(|waiting| waiting.paused.is_some()).count();
        let own =
            if preempted < self.slots { pages(candidate) } else { candidate.capacity.div_ceil(PAGE_TOKENS) };
        let running = self.running.iter().map(|seat| &seat.sequence);
        let passed: usize = running.filter(|other| other.arrival > first.arrival).map(pages).sum();
        own + self.cache.pages_in_use().max(passed + pages(first)) <= self.pages
    }

    /// Takes a sequence out of the queue, if there are pages for it.
    fn seat(&mut self, place: usize) -> Option<Seat> {
        let Waiting { sequence, paused } = &mut self.waiting[place];
        let (tenancy, marks) = match paused {
            Some((holding, marks)) => {
                let resumed = self.cache.resume(holding, sequence.completed, sequence.reach());
                (resumed.map_err(|error| sequence.fail(error)).ok()??, marks.clone())
            }
            None => Self::start(&mut self.cache, sequence)?,
        };
        Some(Seat { tenancy, marks, sequence: self.waiting.remove(place)?.sequence })
    }

    fn start(cache: &mut Cache, sequence: &mut Sequence) -> Option<(Tenancy, Marks)> {
        let reusable = sequence.identity(if sequence.hints.is_some() { sequence.tokens.len() } else { 0 });
        let (tenancy, origin) = cache.admit(sequence.cache_salt, &reusable, sequence.reach())?;
        sequence.start(origin);
        let marks =
            sequence.hints.as_ref().map(|hints| cache.marks(hints, origin.reused, sequence.prompt_end));
        Some((tenancy, marks.unwrap_or_default()))
    }

    /// Takes out the sequences that are over, and leaves their checkpoints. The caller closes them.
    pub fn retire(&mut self) -> Vec<Sequence> {
        let mut over = Vec::new();
        for Seat { tenancy, sequence, .. } in self.running.extract_if(.., |seat| seat.sequence.poll_over()) {
            over.push((Some(self.cache.vacate(tenancy, sequence.completed)), sequence));
        }
        for _ in 0..self.waiting.len() {
            match self.waiting.pop_front_if(|waiting| waiting.sequence.poll_over()) {
                Some(Waiting { sequence, paused }) => {
                    over.push((paused.map(|(holding, _)| holding), sequence))
                }
                None => self.waiting.rotate_left(1),
            }
        }
        let settle = |(holding, sequence): (Option<Holding>, Sequence)| {
            match holding {
                Some(holding) if sequence.is_reusable() => {
                    self.cache.keep(
                        holding,
                        sequence.cache_salt,
                        sequence.identity(sequence.completed).into_owned(),
                        sequence.unread(),
                    );
                }
                holding => self.cache.release(holding.unwrap_or_default()),
            }
            sequence
        };
        let over: Vec<_> = over.into_iter().map(settle).collect();
        if over.iter().any(|sequence| matches!(sequence.error(), Some(Error::Device(_)))) {
            self.cache.forget_unfiled();
        }
        over
    }

    /// Every sequence that has something on the devices or in transit.
    pub fn started(&mut self) -> impl Iterator<Item = &mut Sequence> {
        let paused = self.waiting.iter_mut().filter(|waiting| waiting.paused.is_some());
        self.running
            .iter_mut()
            .map(|seat| &mut seat.sequence)
            .chain(paused.map(|waiting| &mut waiting.sequence))
    }

    /// Every sequence, without a thought for the cache.
    pub fn take_all(&mut self) -> impl Iterator<Item = Sequence> {
        let waiting = self.waiting.drain(..).map(|waiting| waiting.sequence);
        self.running.drain(..).map(|seat| seat.sequence).chain(waiting)
    }

    pub fn status(&self) -> Status {
        let mut slots = vec![None; self.slots];
        self.running.iter().for_each(|seat| slots[seat.tenancy.slot] = Some(seat.sequence.status()));
        let (pages, pages_in_use) = (self.pages, self.cache.pages_in_use());
        Status { slots, queued: self.waiting.len(), pages_in_use, pages, cache: self.cache.status() }
    }
}
