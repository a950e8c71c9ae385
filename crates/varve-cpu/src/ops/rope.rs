//! Rotary position embedding.

use varve_device::{Rope, Step};

use super::row;
use crate::Pool;

/// The cosine and sine of one pair's angle, times the rope's magnitude.
pub(super) type Rotation = [f32; 2];

/// The rotations of a step's rows, computed once for all layers that have the same rope.
#[derive(Default)]
pub(super) struct Angles {
    rope: Option<Rope>,
    /// `[row][pair]`.
    rotations: Vec<Rotation>,
}

impl Angles {
    pub fn forget(&mut self) {
        self.rope = None;
    }

    /// Computes the rotations of `rope` at the step's positions, unless the last call has done so.
    pub fn prepare(&mut self, pool: &Pool, rope: &Rope, step: &Step) {
        if self.rope.as_ref() != Some(rope) && !rope.frequencies.is_empty() {
            let pairs = rope.frequencies.len();
            self.rotations.resize(step.rows() * pairs, [0.0; 2]);
            pool.for_each_chunk(&mut self.rotations, pairs, |index, rotations| {
                fill_rotations(rope, step.positions[index], rotations)
            });
            self.rope = Some(rope.clone());
        }
    }

    /// Rotates a head of row `index`.
    pub fn rotate(&self, rope: &Rope, index: usize, head: &mut [f32]) {
        rotate(rope, row(&self.rotations, index, rope.frequencies.len()), head);
    }
}

/// Rotates a head at a position that need not be one of the step's.
pub(super) fn rotate_at(rope: &Rope, position: [u32; 3], head: &mut [f32]) {
    let mut rotations = vec![[0.0; 2]; rope.frequencies.len()];
    fill_rotations(rope, position, &mut rotations);
    rotate(rope, &rotations, head);
}

fn fill_rotations(rope: &Rope, position: [u32; 3], rotations: &mut [Rotation]) {
    for ((rotation, frequency), &part) in rotations.iter_mut().zip(rope.frequencies.iter()).zip(&rope.parts) {
        let (sin, cos) = (position[usize::from(part)] as f32 * frequency).sin_cos();
        *rotation = [cos * rope.magnitude, sin * rope.magnitude];
    }
}

fn rotate(rope: &Rope, rotations: &[Rotation], head: &mut [f32]) {
    let rotate_pair = |a: &mut f32, b: &mut f32, [cos, sin]: Rotation| {
        let rotated_a = *a * cos - *b * sin;
        *b = *b * cos + *a * sin;
        *a = rotated_a;
    };
    if rope.adjacent {
        head.as_chunks_mut()
            .0
            .iter_mut()
            .zip(rotations)
            .for_each(|([a, b], &rotation)| rotate_pair(a, b, rotation));
    } else {
        let (first, second) = head.split_at_mut(rotations.len());
        first
            .iter_mut()
            .zip(second)
            .zip(rotations)
            .for_each(|((a, b), &rotation)| rotate_pair(a, b, rotation));
    }
}
