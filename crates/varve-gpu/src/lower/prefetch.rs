//! Fetching a layer's likeliest misses while the GPU works on the dense weights before it.
//!
//! The guess is what the next layer's router says to this layer's input. It only moves bytes, so it changes no result.

use varve_device::{ExpertLayout, Matrix, Moe};

use super::{Call, Lowering, Order};
use crate::args::{Address, Output, args};
use crate::modules::{Variant, variant};

/// The most experts that can be fetched ahead of a layer, as in `expert_cache.cuh`.
pub const MAX_PREFETCHES: usize = 16;
/// The most rows in a step that fetches ahead. Larger steps have too many misses for a few to matter, and a graph with a
/// branch takes VRAM.
pub const MAX_PREFETCH_ROWS: usize = 8;
/// The size of `Prefetch` in `expert_cache.cuh`.
const ENTRY_BYTES: usize = 24;
const GUESS: &str = "guess_misses";
const COPY: &str = "prefetch_experts";

/// Scratch that every layer uses in turn.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    logits: Address,
    list: Address,
}

/// What a layer's calls need to know of the fetch that was made for it.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The experts that were fetched; null if there was no fetch.
    pub list: Address,
    /// For the first call that touches the slot table or the guess's logits.
    pub after_guess: Order,
    /// For the first call that reads or writes a slot.
    pub after_copy: Order,
}

fn prefetch_variant(moe: &Moe) -> Variant {
    variant!("prefetch.cu", EXPERTS = moe.experts(), USED = moe.experts_used)
}

impl<'a> Lowering<'a> {
    /// Lets the step's layers fetch ahead, if the stage is to. Call it before the first op.
    pub fn allow_prefetch(&mut self) {
        let layers = &self.program.layers[self.spec.layers.clone()];
        let experts = layers.iter().filter_map(|layer| layer.moe()).map(Moe::experts).max();
        if let Some(experts) = experts.filter(|_| self.tables.prefetch > 0) {
            // Larger steps take it too, so that the largest has the most scratch.
            let logits = self.keep(4 * MAX_PREFETCH_ROWS * experts);
            let buffers = Buffers { logits, list: self.keep(ENTRY_BYTES * MAX_PREFETCHES) };
            self.prefetching = (self.rows <= MAX_PREFETCH_ROWS).then_some(buffers);
        }
    }

    /// The experts that `layer` fetches ahead. Their router is like its own, so that the same kernel multiplies both.
    fn ahead_of(&self, layer: usize) -> Option<(&'a Moe, Buffers)> {
        let moe_of = |layer| self.spec.layers.contains(&layer).then(|| self.program.layers[layer].moe())?;
        let (own, next) = (moe_of(layer)?, moe_of(layer + 1)?);
        let is_alike = (own.router.format, own.experts()) == (next.router.format, next.experts());
        Some(next).filter(|_| is_alike).zip(self.prefetching)
    }

    pub(super) fn arrival(&self) -> Arrival {
        match self.layer.checked_sub(1).and_then(|layer| self.ahead_of(layer)) {
            Some((_, Buffers { list, .. })) => {
                Arrival { list, after_guess: Order::After(GUESS), after_copy: Order::After(COPY) }
            }
            None => Arrival { list: 0, after_guess: Order::InLine, after_copy: Order::InLine },
        }
    }

    /// The next layer's router, and where its product with this layer's input goes.
    pub(super) fn next_router(&self) -> Option<(&'a Matrix, Output)> {
        let (next, buffers) = self.ahead_of(self.layer)?;
        Some((&next.router, Output::stored(buffers.logits, next.experts())))
    }

    /// Follows the routing, which has then taken its own victims.
    pub(super) fn guess_misses(&mut self) {
        let Some((next, Buffers { logits, list })) = self.ahead_of(self.layer) else { return };
        let [first_expert, first_slot, slots] = self.tables.pool(self.layer + 1);
        let numbers = [first_slot, slots, first_expert, self.tables.prefetch, self.rows];
        // The policy starts with the step's number.
        let args = args![logits, self.inputs.policy, list, self.tables.cache, numbers];
        let call = Call::new(prefetch_variant(next), GUESS, [1, 1, 1], 512, args);
        self.calls.push(Call { order: Order::Aside, ..call });
    }

    /// Follows this layer's gate and up, which take most of what its own misses need of the PCIe link.
    pub(super) fn prefetch_experts(&mut self) {
        let Some((next, Buffers { list, .. })) = self.ahead_of(self.layer) else { return };
        let args = args![list, self.tables.prefetch, ExpertLayout::of(next).bytes / 16];
        let call = Call::new(prefetch_variant(next), COPY, [32, 1, 1], 128, args);
        self.calls.push(Call { order: Order::Aside, ..call });
    }
}
