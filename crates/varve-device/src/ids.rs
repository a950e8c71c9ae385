//! Ids for the three things that a layer uses: weights, experts and state.
//!
//! They are separate types because a looped model runs the same layers several times. Those runs share their weights
//! and experts, but each has its own state.

use crate::Matrix;

/// Identifies a weight by the memory that it lies in, so that a device uploads a shared weight only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId {
    storage: usize,
    offset: usize,
    bytes: usize,
}

impl WeightId {
    /// A matrix is known by its place in the model's file.
    pub fn of_matrix(matrix: &Matrix) -> Self {
        let [storage, offset, bytes] = matrix.bytes.identity();
        WeightId { storage, offset, bytes }
    }

    /// A decoded array is known by its address, so it must belong to a program that outlives the id.
    pub fn of_array<T>(values: &[T]) -> Self {
        WeightId { storage: values.as_ptr().addr(), offset: 0, bytes: size_of_val(values) }
    }

    /// The size of the weight.
    pub fn bytes(self) -> usize {
        self.bytes
    }
}

/// Names the routed experts of a MoE layer. Its number is that of the first layer which uses them, and is also their
/// row in a saved expert ranking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExpertSetId(pub usize);

/// Names what one layer keeps of each sequence: its KV cache or its recurrent state. No two layers of a program have
/// the same id, and ids rise with the order of the layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StateId(pub usize);
