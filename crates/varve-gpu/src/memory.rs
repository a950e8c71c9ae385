//! Address arithmetic for a stage's VRAM, and typed access to host memory that the GPU has mapped.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::Pod;
use varve_device::{Matrix, Vector};

use crate::Result;
use crate::args::Address;
use crate::driver::{Context, HostBuffer};

/// Every allocation starts on a multiple of this.
pub const ALIGNMENT: usize = 256;

/// Hands out consecutive pieces of a range of addresses.
#[derive(Clone, Copy, Debug)]
pub struct Bump {
    base: Address,
    used: usize,
    peak: usize,
}

impl Bump {
    /// A base for finding sizes without a GPU. It is not 0, which kernels take for null.
    pub const NO_GPU: Address = ALIGNMENT as Address;

    pub fn new(base: Address) -> Self {
        Bump { base, used: 0, peak: 0 }
    }

    pub fn take(&mut self, bytes: usize) -> Address {
        let address = self.base + self.used as u64;
        self.used += bytes.next_multiple_of(ALIGNMENT);
        self.peak = self.peak.max(self.used);
        address
    }

    pub fn words(&mut self, count: usize) -> Address {
        self.take(4 * count)
    }

    /// The bytes in use, which [`release_to`](Self::release_to) can go back to.
    pub fn used(&self) -> usize {
        self.used
    }

    pub fn release_to(&mut self, used: usize) {
        self.used = used;
    }

    /// The most bytes that were ever in use, and some slack: unpackers may read a word past their data.
    pub fn peak(&self) -> usize {
        self.peak + ALIGNMENT
    }
}

/// What a resident allocation starts with.
#[derive(Clone, Debug)]
pub enum Contents {
    Matrix(Matrix),
    Bytes(Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    /// The address and length of a small weight on the host.
    Array(usize, usize),
    Matrix([usize; 3]),
    State(usize, &'static str),
}

/// What an array of state has for each slot or page, in bytes, and what of that a copy needs.
#[derive(Clone, Copy, Debug)]
pub enum Keeping {
    Pages(usize),
    Slots(usize),
    /// A ring for each slot, of which the last `reach` tokens matter.
    Rings {
        row_bytes: usize,
        length: usize,
        reach: usize,
    },
    /// Kept for each slot from one step to the next, but never copied.
    Passing(usize),
    /// For each page, `bytes` in host memory, and in VRAM a word for each of its `blocks` that names a slot.
    Streamed {
        bytes: usize,
        blocks: usize,
    },
}

/// Weights and state, which stay on the GPU. Each gets its place when lowering first asks for it, so one
/// lowering without a GPU lays out all of them.
#[derive(Clone, Debug)]
pub struct Resident {
    /// Where offset 0 lies.
    pub base: Address,
    /// The offset and contents of each weight.
    pub uploads: Vec<(u64, Contents)>,
    /// The layer, offset and layout of each array of state. Saved conversations hold a layer's arrays in this order.
    pub states: Vec<(usize, u64, Keeping)>,
    offsets: HashMap<Key, u64>,
    room: Bump,
}

impl Resident {
    pub fn new() -> Self {
        Resident {
            base: Bump::NO_GPU,
            uploads: Vec::new(),
            states: Vec::new(),
            offsets: HashMap::new(),
            room: Bump::new(0),
        }
    }

    pub fn bytes(&self) -> usize {
        self.room.peak()
    }

    pub fn weight_bytes(&self) -> usize {
        let of_key = |key: &Key| match *key {
            Key::Array(_, bytes) | Key::Matrix([.., bytes]) => bytes,
            Key::State(..) => 0,
        };
        // A matrix that shares another's start has no memory of its own.
        let mut sizes: Vec<_> = self.offsets.iter().map(|(key, &offset)| (offset, of_key(key))).collect();
        sizes.sort_unstable();
        sizes.chunk_by(|a, b| a.0 == b.0).map(|sharers| sharers[sharers.len() - 1].1).sum()
    }

    fn weights(&mut self, key: Key, bytes: usize, contents: impl FnOnce() -> Contents) -> Address {
        let offset = self.offsets.entry(key).or_insert_with(|| {
            let offset = self.room.take(bytes);
            self.uploads.push((offset, contents()));
            offset
        });
        self.base + *offset
    }

    pub fn matrix(&mut self, matrix: &Matrix) -> Address {
        self.weights(Key::Matrix(matrix.bytes.identity()), matrix.bytes.len(), || {
            Contents::Matrix(matrix.clone())
        })
    }

    /// Lets a matrix that is the first rows of `whole` use its memory.
    pub fn share_start(&mut self, whole: &Matrix, start: &Matrix) {
        let offset = self.matrix(whole) - self.base;
        self.offsets.insert(Key::Matrix(start.bytes.identity()), offset);
    }

    /// The slice must belong to the program, since its address identifies it.
    pub fn array<T: Pod>(&mut self, values: &[T]) -> Address {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.weights(Key::Array(bytes.as_ptr().addr(), bytes.len()), bytes.len(), || {
            Contents::Bytes(bytes.to_vec())
        })
    }

    pub fn optional(&mut self, vector: Option<&Vector>) -> Address {
        vector.map_or(0, |vector| self.array(vector))
    }

    /// A layer's bookkeeping, which starts as zeros.
    pub fn zeroed(&mut self, layer: usize, name: &'static str, bytes: usize) -> Address {
        let offset = self.offsets.entry(Key::State(layer, name)).or_insert_with(|| {
            let offset = self.room.take(bytes);
            self.uploads.push((offset, Contents::Bytes(vec![0; bytes])));
            offset
        });
        self.base + *offset
    }

    /// The bytes of a page in host memory, over the streamed layers whose state lies before `end`.
    pub fn host_page_bytes(&self, end: Address) -> usize {
        let before = self.states.iter().filter(|(_, offset, _)| self.base + offset < end);
        before
            .map(|(.., keeping)| if let Keeping::Streamed { bytes, .. } = keeping { *bytes } else { 0 })
            .sum()
    }

    /// A layer's state of one kind for `count` slots or pages, which starts undefined.
    pub fn state(&mut self, layer: usize, name: &'static str, count: usize, keeping: Keeping) -> Address {
        let offset = self.offsets.entry(Key::State(layer, name)).or_insert_with(|| {
            let bytes = match keeping {
                Keeping::Pages(bytes) | Keeping::Slots(bytes) | Keeping::Passing(bytes) => bytes,
                Keeping::Rings { row_bytes, length, .. } => row_bytes * length,
                Keeping::Streamed { blocks, .. } => 4 * blocks,
            };
            let offset = self.room.take(count * bytes);
            self.states.push((layer, offset, keeping));
            offset
        });
        self.base + *offset
    }
}

/// Host memory that kernels read and write in place. Use it only while no such kernel is in flight.
pub struct Mapped(HostBuffer);

impl Mapped {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Ok(Mapped(HostBuffer::new(context, bytes.next_multiple_of(ALIGNMENT).max(ALIGNMENT))?))
    }

    /// Where the GPU sees byte `offset`.
    pub fn address(&self, offset: usize) -> Address {
        self.0.address() + offset as u64
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    pub fn slice<T: Pod>(&mut self, offset: usize, count: usize) -> &mut [T] {
        let bytes = count * size_of::<T>();
        assert!(offset + bytes <= self.0.len(), "a range inside the mapped buffer");
        // SAFETY: the range is inside the buffer, which starts zeroed, and `&mut self` excludes other host access.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.0.as_ptr().add(offset), bytes)
        })
    }

    pub fn write<T: Pod>(&mut self, offset: usize, values: &[T]) {
        self.slice(offset, values.len()).copy_from_slice(values);
    }
}
