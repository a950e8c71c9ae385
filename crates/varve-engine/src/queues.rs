//! The waiting and the running requests: admission, block allocation, and preemption when the KV pages run out.

use std::collections::VecDeque;

use varve_device::{PAGE_TOKENS, StageSpec};

use crate::prefix_cache::{
    BlockRefs, BlockTable, Blocked, CacheHandle, CheckpointPositions, FolderRead, PrefixCache,
};
use crate::sequence::Sequence;
use crate::{Error, Status};

/// A request that has a sequence slot and KV pages on the devices.
pub struct Running {
    pub sequence: Sequence,
    pub block_table: BlockTable,
    /// Where its prompt is yet to leave checkpoints in the prefix cache.
    pub checkpoints: CheckpointPositions,
}

struct Waiting {
    sequence: Sequence,
    /// Present if it has run before.
    preempted: Option<Preempted>,
    read: FolderRead,
}

/// What a preempted request needs to go on. Its blocks are swapped out to RAM when their room is needed, so nothing
/// is computed twice.
struct Preempted {
    blocks: BlockRefs,
    checkpoints: CheckpointPositions,
}

/// Both queues are in the order of arrival.
pub struct Queues {
    pub running: Vec<Running>,
    waiting: VecDeque<Waiting>,
    /// It also allocates the blocks, like vLLM's block manager.
    pub cache: CacheHandle,
    /// The number of requests so far, which gives each its place in the order of arrival.
    pub arrivals: u64,
    /// Whether the last admission left a slot free for want of KV pages.
    lacks_pages: bool,
    max_running: usize,
    total_pages: usize,
}

fn pages_needed(sequence: &Sequence) -> usize {
    sequence.tokens_needed().div_ceil(PAGE_TOKENS)
}

impl Queues {
    pub fn new(spec: &StageSpec, cache: CacheHandle) -> Self {
        Queues {
            running: Vec::new(),
            waiting: VecDeque::new(),
            cache,
            arrivals: 0,
            lacks_pages: false,
            max_running: spec.sequences,
            total_pages: spec.pages,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Whether nothing runs, and a request waits for its blocks to come from the folder.
    pub fn waits_only_for_folder(&self) -> bool {
        self.running.is_empty() && self.waiting.iter().any(|waiting| waiting.read.has_begun())
    }

    fn has_free_slot(&self) -> bool {
        self.running.len() < self.max_running
    }

    pub fn enqueue(&mut self, sequences: Vec<Sequence>) {
        for mut sequence in sequences {
            self.arrivals += 1;
            sequence.arrival = self.arrivals;
            self.waiting.push_back(Waiting { sequence, preempted: None, read: FolderRead::default() });
        }
    }

    /// Gives every running request the pages for its next step. Returns false if there are too few.
    pub fn allocate_for_running(&mut self) -> bool {
        for request in &mut self.running {
            if !self.cache.lock().grow(&mut request.block_table, request.sequence.tokens_needed()) {
                return false;
            }
        }
        true
    }

    /// Moves the youngest running request back to the waiting queue. It must have no rows in flight.
    pub fn preempt_youngest(&mut self) {
        let Some(Running { sequence, block_table, checkpoints }) = self.running.pop() else { return };
        let blocks = self.cache.lock().free(block_table, sequence.completed);
        let index = self.waiting.partition_point(|other| other.sequence.arrival < sequence.arrival);
        let preempted = Some(Preempted { blocks, checkpoints });
        self.waiting.insert(index, Waiting { sequence, preempted, read: FolderRead::default() });
    }

    /// Admits as many waiting requests as can get a slot and the pages for their prompt. One whose blocks are being read
    /// from the folder keeps a slot free for itself, which also bounds the RAM that such reads take.
    pub fn admit_waiting(&mut self) {
        let mut index = 0;
        let mut reserved_slots = 0;
        self.lacks_pages = false;
        while self.running.len() + reserved_slots < self.max_running && index < self.waiting.len() {
            let may_start = index == 0 || self.may_overtake(index);
            if let Err(blocked) = if may_start { self.try_admit(index) } else { Err(Blocked::OnPages) } {
                self.lacks_pages |= blocked == Blocked::OnPages;
                reserved_slots += usize::from(self.waiting[index].read.has_begun());
                index += 1;
            }
        }
    }

    /// Admits the oldest waiting request once every running one arrived after it, so that it cannot starve. Returns
    /// false if they hold the KV pages or the slot that it needs.
    pub fn admit_overtaken(&mut self) -> bool {
        let Some(oldest_waiting) = self.waiting.front() else { return true };
        let Some(oldest_running) = self.running.first() else { return true };
        if oldest_running.sequence.arrival < oldest_waiting.sequence.arrival {
            return true;
        }
        self.has_free_slot() && self.try_admit(0) != Err(Blocked::OnPages)
    }

    /// Whether the waiting request at `index` may start before the oldest waiting one. It must fit now, and must leave
    /// the oldest one enough pages to start once all requests that arrived before that one have finished.
    fn may_overtake(&self, index: usize) -> bool {
        let oldest = &self.waiting[0].sequence;
        let candidate = &self.waiting[index].sequence;
        // Each preempted request keeps its state in RAM. Once there are many, only a request that cannot outgrow
        // the free pages may start, since any other would soon add to them.
        let preempted = self.waiting.iter().take(index).filter(|waiting| waiting.preempted.is_some()).count();
        let candidate_pages = if preempted < self.max_running {
            pages_needed(candidate)
        } else {
            candidate.capacity.div_ceil(PAGE_TOKENS)
        };
        let running = self.running.iter().map(|request| &request.sequence);
        let overtakers_pages: usize =
            running.filter(|other| other.arrival > oldest.arrival).map(pages_needed).sum();
        let others_pages = self.cache.lock().pages_in_use().max(overtakers_pages + pages_needed(oldest));
        candidate_pages + others_pages <= self.total_pages
    }

    /// Moves the waiting request at `index` to the running queue.
    fn try_admit(&mut self, index: usize) -> Result<(), Blocked> {
        let Waiting { sequence, preempted, read } = &mut self.waiting[index];
        let (block_table, checkpoints) = match preempted {
            Some(preempted) => resume(&mut self.cache.lock(), sequence, preempted, read)?,
            None => start(&mut self.cache.lock(), sequence, read)?,
        };
        let Waiting { sequence, .. } = self.waiting.remove(index).expect("the index is in the queue");
        let position = self.running.partition_point(|other| other.sequence.arrival < sequence.arrival);
        self.running.insert(position, Running { sequence, block_table, checkpoints });
        Ok(())
    }

    /// Takes the finished requests out of both queues, and gives their blocks to the prefix cache. The caller closes
    /// them.
    pub fn remove_finished(&mut self) -> Vec<Sequence> {
        let mut finished = Vec::new();
        let mut index = 0;
        while index < self.running.len() {
            if self.running[index].sequence.poll_finished() {
                let Running { sequence, block_table, .. } = self.running.remove(index);
                let blocks = self.cache.lock().free(block_table, sequence.completed);
                finished.push((sequence, Some(blocks)));
            } else {
                index += 1;
            }
        }
        let mut index = 0;
        while index < self.waiting.len() {
            if self.waiting[index].sequence.poll_finished() {
                let Waiting { sequence, preempted, .. } =
                    self.waiting.remove(index).expect("the index is in the queue");
                finished.push((sequence, preempted.map(|preempted| preempted.blocks)));
            } else {
                index += 1;
            }
        }

        let mut sequences = Vec::new();
        for (sequence, blocks) in finished {
            if let Some(blocks) = blocks {
                self.cache_or_release(&sequence, blocks);
            }
            sequences.push(sequence);
        }
        // A device that has failed may have left any unsaved block half written.
        if sequences.iter().any(|sequence| matches!(sequence.error(), Some(Error::Device(_)))) {
            self.cache.lock().forget_unsaved();
        }
        sequences
    }

    fn cache_or_release(&mut self, sequence: &Sequence, blocks: BlockRefs) {
        if sequence.is_reusable() {
            let tokens = sequence.cache_key(sequence.completed).into_owned();
            self.cache.lock().keep(blocks, sequence.cache_salt, tokens, sequence.pending_token());
        } else {
            self.cache.lock().release(blocks);
        }
    }

    /// Every sequence that has blocks: the running ones and the preempted ones.
    pub fn started(&mut self) -> impl Iterator<Item = &mut Sequence> {
        let running = self.running.iter_mut().map(|request| &mut request.sequence);
        let preempted = self.waiting.iter_mut().filter(|waiting| waiting.preempted.is_some());
        running.chain(preempted.map(|waiting| &mut waiting.sequence))
    }

    /// Empties both queues without freeing any block, for an engine that cannot go on.
    pub fn take_all(&mut self) -> impl Iterator<Item = Sequence> {
        let waiting = self.waiting.drain(..).map(|waiting| waiting.sequence);
        self.running.drain(..).map(|request| request.sequence).chain(waiting)
    }

    pub fn status(&self) -> Status {
        let mut slots = vec![None; self.max_running];
        for request in &self.running {
            slots[request.block_table.slot] = Some(request.sequence.status());
        }
        let cache = self.cache.lock();
        Status {
            slots,
            queued: self.waiting.len(),
            lacks_pages: self.lacks_pages && !self.waiting.is_empty() && self.has_free_slot(),
            pages_in_use: cache.pages_in_use(),
            pages: self.total_pages,
            cache: cache.status(),
        }
    }
}

/// Allocates blocks for a new request, on top of its longest cached prefix.
fn start(
    cache: &mut PrefixCache,
    sequence: &mut Sequence,
    read: &mut FolderRead,
) -> Result<(BlockTable, CheckpointPositions), Blocked> {
    let uses_prefix_cache = sequence.checkpoint_hints.is_some();
    let reusable_tokens = if uses_prefix_cache { sequence.tokens.len() } else { 0 };
    let key = sequence.cache_key(reusable_tokens);
    let (block_table, hit) = cache.admit(sequence.cache_salt, &key, sequence.tokens_needed(), read)?;
    sequence.start(hit);
    let checkpoints = match &sequence.checkpoint_hints {
        Some(hints) => cache.checkpoint_positions(hints, hit.reused, sequence.prompt_end),
        None => CheckpointPositions::default(),
    };
    Ok((block_table, checkpoints))
}

/// Swaps a preempted request in. If its blocks cannot be read back from the disk, the request fails.
fn resume(
    cache: &mut PrefixCache,
    sequence: &mut Sequence,
    preempted: &mut Preempted,
    read: &mut FolderRead,
) -> Result<(BlockTable, CheckpointPositions), Blocked> {
    match cache.resume(&mut preempted.blocks, sequence.completed, sequence.tokens_needed(), read) {
        Ok(block_table) => Ok((block_table?, preempted.checkpoints.clone())),
        Err(error) => {
            sequence.fail(error);
            // No other request is preempted for it, and it leaves the queue with the next step.
            Err(Blocked::OnFolder)
        }
    }
}
