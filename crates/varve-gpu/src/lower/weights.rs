//! Where a stage's dense weights lie in VRAM.

use std::collections::HashMap;

use bytemuck::Pod;
use varve_device::{Matrix, Vector, WeightId};

use super::bump::{Bump, UNALLOCATED};
use crate::kernels::activations::Affine;
use crate::kernels::{Address, NULL};

/// The bytes that a weight is uploaded from.
#[derive(Clone, Debug)]
pub enum Contents {
    Matrix(Matrix),
    Bytes(Vec<u8>),
}

/// Each weight gets its place when lowering first asks for it, so lowering a stage without a GPU lays them all out.
#[derive(Clone, Debug)]
pub struct Weights {
    /// Where offset 0 lies.
    pub base: Address,
    /// The offset and the contents of each weight that has not been uploaded yet.
    pub uploads: Vec<(u64, Contents)>,
    offsets: HashMap<WeightId, u64>,
    room: Bump,
    content_bytes: usize,
}

impl Weights {
    pub fn new() -> Self {
        Weights {
            base: UNALLOCATED,
            uploads: Vec::new(),
            offsets: HashMap::new(),
            room: Bump::new(0),
            content_bytes: 0,
        }
    }

    /// The size of the buffer that holds them.
    pub fn buffer_bytes(&self) -> usize {
        self.room.peak()
    }

    /// The same without padding.
    pub fn content_bytes(&self) -> usize {
        self.content_bytes
    }

    fn place(&mut self, id: WeightId, contents: impl FnOnce() -> Contents) -> Address {
        let offset = self.offsets.entry(id).or_insert_with(|| {
            let offset = self.room.take(id.bytes());
            self.content_bytes += id.bytes();
            self.uploads.push((offset, contents()));
            offset
        });
        self.base + *offset
    }

    pub fn matrix(&mut self, matrix: &Matrix) -> Address {
        self.place(WeightId::of_matrix(matrix), || Contents::Matrix(matrix.clone()))
    }

    /// Lets `first_rows`, which is the start of `whole`, use the memory of that.
    pub fn share_first_rows(&mut self, whole: &Matrix, first_rows: &Matrix) {
        let offset = self.matrix(whole) - self.base;
        self.offsets.insert(WeightId::of_matrix(first_rows), offset);
    }

    /// The slice must belong to the program, since its address identifies it.
    pub fn array<T: Pod>(&mut self, values: &[T]) -> Address {
        if values.is_empty() {
            return NULL;
        }
        self.place(WeightId::of_array(values), || Contents::Bytes(bytemuck::cast_slice(values).to_vec()))
    }

    pub fn affine(&mut self, varve_device::Affine { scales, biases }: &varve_device::Affine) -> Affine {
        Affine { scales: self.optional(scales.as_ref()), biases: self.optional(biases.as_ref()) }
    }

    pub fn optional(&mut self, vector: Option<&Vector>) -> Address {
        vector.map_or(NULL, |vector| self.array(vector))
    }
}
