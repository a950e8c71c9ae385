//! The ops of a [`Program`], one to a file. Buffers hold the step's rows one after the other.

mod attention;
mod convolution;
mod delta_net;
mod depth;
mod draft;
mod feed_forward;
mod head;
mod history;
mod indexer;
mod moe;
mod ngram;
mod paged_cache;
mod relative;
mod residual;
mod rope;
mod sliding_window;

use std::sync::Arc;

use varve_device::{Program, SavedArray};

pub(crate) use self::attention::AttentionState;
pub(crate) use self::convolution::Convolution;
pub(crate) use self::delta_net::DeltaNetState;
pub(crate) use self::depth::{add_convolved, depth_input};
pub(crate) use self::draft::{Residuals, merge, norm_for_draft_head};
pub(crate) use self::feed_forward::feed_forward;
pub(crate) use self::head::head;
pub(crate) use self::moe::moe;
pub(crate) use self::ngram::NgramState;
pub(crate) use self::residual::{add_block, pre_norm};
use crate::arena::Arena;
use crate::{ExpertRunner, Pool};

/// An array of a saved copy, and the pieces of memory that hold it, in order.
pub(crate) type SavedMemory<'a> = (SavedArray, Vec<&'a mut [u8]>);

/// What all ops share: the threads, the model's sizes and temporary memory.
pub(crate) struct Context {
    /// The experts that the rows have used since this was last emptied.
    pub routing: Vec<u16>,
    pub pool: Arc<Pool>,
    hidden: usize,
    streams: usize,
    epsilon: f32,
    pub runner: ExpertRunner,
    arena: Arena,
    angles: rope::Angles,
    /// One for each thread.
    score_scratch: Vec<paged_cache::ScoreScratch>,
}

impl Context {
    pub fn new(program: &Program, pool: Arc<Pool>) -> Self {
        Context {
            routing: Vec::new(),
            hidden: program.hidden,
            streams: program.streams,
            epsilon: program.epsilon,
            runner: ExpertRunner::new(pool.clone()),
            arena: Arena::default(),
            angles: rope::Angles::default(),
            score_scratch: (0..pool.threads()).map(|_| paged_cache::ScoreScratch::default()).collect(),
            pool,
        }
    }

    /// Forgets what held only for the last step.
    pub fn begin_step(&mut self) {
        self.angles.forget();
    }
}

/// Row `index` of a buffer whose rows have `width` items.
pub(crate) fn row<T>(buffer: &[T], index: usize, width: usize) -> &[T] {
    &buffer[index * width..][..width]
}

fn row_mut<T>(buffer: &mut [T], index: usize, width: usize) -> &mut [T] {
    &mut buffer[index * width..][..width]
}

/// Leaves in `order` the indices of the `count` highest scores, best first; ties go to the lower
/// index. A NaN counts as highest, so that it reaches the logits.
fn choose_best(scores: &[f32], count: usize, order: &mut Vec<u64>) {
    // Each index sits below its score's rank, so that plain integers sort best first.
    let rank = |score: f32| match (score + 0.0).to_bits() {
        _ if score.is_nan() => 0,
        bits if bits >> 31 == 0 => !bits & u32::MAX >> 1,
        bits => bits,
    };
    order.clear();
    order.extend((0..).zip(scores).map(|(index, &score)| u64::from(rank(score)) << 32 | index));
    if count < order.len() {
        order.select_nth_unstable(count);
        order.truncate(count);
    }
    order.sort_unstable();
    order.iter_mut().for_each(|entry| *entry &= u64::from(u32::MAX));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_come_first_with_nan_on_top_and_ties_to_the_lower_index() {
        let mut order = Vec::new();
        choose_best(&[-0.0, -2.0, 3.0, 0.0, -f32::NAN, -1.0, 3.0, 0.5], 7, &mut order);
        assert_eq!(order, [4, 2, 6, 7, 0, 3, 5]);
    }
}
