//! Prefetches a layer's likeliest misses over PCIe while the GPU works on the dense weights before it.
//!
//! The guess is what the next layer's router says to this layer's input. It only moves bytes, so it changes no result.

use varve_device::{ExpertLayout, Layer, Moe};

use super::call::{Call, Order};
use super::dense::Product;
use super::lowering::{Lowering, PrefetchBuffers};
use super::moe::{dense_matrices, routing_constants};
use super::stage::Prefetching;
use crate::kernels::activations::Output;
use crate::kernels::expert_cache::{self, Prefetch};
use crate::kernels::prefetch::{GUESS_MISSES, GuessArgs, PREFETCH_EXPERTS, PrefetchArgs};
use crate::kernels::{Address, NULL};

/// The most experts that can be prefetched for a layer.
pub const MAX_PREFETCHES: usize = expert_cache::MAX_PREFETCHES as usize;
/// The most rows in a step that prefetches. Larger steps have too many misses for a few to matter, and a graph with a
/// branch takes VRAM.
pub const MAX_PREFETCH_ROWS: usize = 8;

/// What one thread block of `prefetch_experts` has in flight.
const BLOCK_BYTES: f64 = 8192.0;
/// A round trip over a busy PCIe link. More bytes in flight than cross it in this time only delay other kernels'
/// reads of the mailbox.
const LATENCY_SECONDS: f64 = 6e-6;

impl Prefetching {
    /// For up to `experts` experts a layer, over a link of this speed.
    pub fn new(experts: usize, link_bytes_per_s: f64) -> Self {
        let blocks = (link_bytes_per_s * LATENCY_SECONDS / BLOCK_BYTES).ceil() as usize;
        Prefetching { experts: experts.min(MAX_PREFETCHES), blocks: blocks.clamp(2, 32) }
    }
}

/// How a layer's calls wait for the prefetch that the layer before has started for it.
#[derive(Clone, Copy, Debug)]
pub struct Prefetched {
    /// The list of prefetched experts; null if there is no prefetch.
    pub list: Address,
    /// For the first call that touches the slot table or the guess's logits.
    pub after_guess: Order,
    /// For the first call that reads or writes a slot.
    pub after_copy: Order,
}

impl<'a> Lowering<'a> {
    /// Lets the step's layers prefetch, if the stage is to. Call it before the first op.
    pub fn allow_prefetch(&mut self) {
        let layers = &self.program.layers[self.spec.layers.clone()];
        let experts = layers.iter().filter_map(Layer::moe).map(Moe::experts).max();
        if let Some(experts) = experts.filter(|_| self.prefetch.experts > 0) {
            // Larger steps take the room too, so that the largest step is the one with the most scratch.
            let buffers = PrefetchBuffers {
                logits: self.keep(4 * MAX_PREFETCH_ROWS * experts),
                list: self.keep(size_of::<Prefetch>() * MAX_PREFETCHES + size_of::<[u32; 2]>()),
            };
            self.prefetch_buffers = (self.rows <= MAX_PREFETCH_ROWS).then_some(buffers);
        }
    }

    /// The next layer's MoE, if `layer` prefetches for it.
    fn prefetched_by(&self, layer: usize) -> Option<(&'a Moe, PrefetchBuffers)> {
        let moe_of =
            |layer| self.program.layers.get(layer).filter(|_| self.spec.layers.contains(&layer))?.moe();
        let own = moe_of(layer)?;
        let next = moe_of(layer + 1)?;
        // One kernel multiplies both routers, and `guess_misses` spares the experts numbered just before the next set.
        let is_alike = own.router.format == next.router.format && own.experts() == next.experts();
        let is_consecutive = next.set.0 == own.set.0 + 1;
        (is_alike && is_consecutive).then_some((next, self.prefetch_buffers?))
    }

    pub fn prefetched(&self) -> Prefetched {
        match self.layer.checked_sub(1).and_then(|layer| self.prefetched_by(layer)) {
            Some((_, buffers)) => Prefetched {
                list: buffers.list,
                after_guess: Order::AfterBranch(GUESS_MISSES.name),
                after_copy: Order::AfterBranch(PREFETCH_EXPERTS.name),
            },
            None => Prefetched { list: NULL, after_guess: Order::Main, after_copy: Order::Main },
        }
    }

    /// The next layer's router, and where its product with this layer's input goes.
    pub fn next_router(&mut self) -> Option<Product<'a>> {
        let (next, buffers) = self.prefetched_by(self.layer)?;
        // These two are placed one after the other, so that prefill multiplies them as one.
        for matrix in dense_matrices(next).into_iter().take(2) {
            self.weights.matrix(matrix);
        }
        Some((&next.router, Output::stored(buffers.logits, next.experts())))
    }

    /// Comes after this layer's routing, which has then evicted what it needs to.
    pub fn guess_misses(&mut self) {
        let Some((next, buffers)) = self.prefetched_by(self.layer) else { return };
        let set = self.tables.set(next.set);
        let args = GuessArgs {
            logits: buffers.logits,
            biases: self.score_biases(next),
            // The step's number is the first field of the policy.
            step: self.inputs.policy,
            prefetches: buffers.list,
            cache: self.tables.cache,
            pool: set.pool,
            first_expert: set.first_expert,
            wanted: self.prefetch.experts,
            rows: self.rows,
        };
        let call = Call::new(GUESS_MISSES, routing_constants(next), [1, 1, 1], 512, args);
        self.calls.push(Call { order: Order::Branch, ..call });
    }

    /// Comes after this layer's experts, which leave PCIe idle from then on.
    pub fn prefetch_experts(&mut self) {
        let Some((next, buffers)) = self.prefetched_by(self.layer) else { return };
        let args = PrefetchArgs { prefetches: buffers.list, expert_bytes: ExpertLayout::of(next).bytes };
        let call =
            Call::new(PREFETCH_EXPERTS, routing_constants(next), [self.prefetch.blocks, 1, 1], 128, args);
        self.calls.push(Call { order: Order::Branch, ..call });
    }
}
