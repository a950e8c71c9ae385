//! Rotary position embedding.

use varve_device::{Rope, Step};

use super::row;
use crate::Pool;

/// The cosine and sine of one pair's angle, times the rope's magnitude.
pub(super) type Turn = [f32; 2];

/// The turns of a step's rows, computed once for all layers that have the same rope.
#[derive(Default)]
pub(super) struct Angles {
    rope: Option<Rope>,
    /// `[row][pair]`.
    turns: Vec<Turn>,
}

impl Angles {
    pub fn forget(&mut self) {
        self.rope = None;
    }

    /// Makes the turns those of `rope` at the step's positions.
    pub fn prepare(&mut self, pool: &Pool, rope: &Rope, step: &Step) {
        if self.rope.as_ref() != Some(rope) {
            let pairs = rope.frequencies.len();
            self.turns.resize(step.rows() * pairs, [0.0; 2]);
            pool.for_each_chunk(&mut self.turns, pairs, |index, turns| {
                fill_turns(rope, step.positions[index], turns)
            });
            self.rope = Some(rope.clone());
        }
    }

    /// Turns a head of row `index`.
    pub fn turn(&self, rope: &Rope, index: usize, head: &mut [f32]) {
        turn(rope, row(&self.turns, index, rope.frequencies.len()), head);
    }
}

/// Turns a head at a position that need not be one of the step's.
pub(super) fn turn_at(rope: &Rope, position: [u32; 3], head: &mut [f32]) {
    let mut turns = vec![[0.0; 2]; rope.frequencies.len()];
    fill_turns(rope, position, &mut turns);
    turn(rope, &turns, head);
}

fn fill_turns(rope: &Rope, position: [u32; 3], turns: &mut [Turn]) {
    for ((turn, frequency), &part) in turns.iter_mut().zip(rope.frequencies.iter()).zip(&rope.parts) {
        let (sin, cos) = (position[usize::from(part)] as f32 * frequency).sin_cos();
        *turn = [cos * rope.magnitude, sin * rope.magnitude];
    }
}

fn turn(rope: &Rope, turns: &[Turn], head: &mut [f32]) {
    let rotate =
        |a: &mut f32, b: &mut f32, [cos, sin]: Turn| (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    if rope.adjacent {
        head.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([a, b], &turn)| rotate(a, b, turn));
    } else {
        let (first, second) = head.split_at_mut(turns.len());
        first.iter_mut().zip(second).zip(turns).for_each(|((a, b), &turn)| rotate(a, b, turn));
    }
}
