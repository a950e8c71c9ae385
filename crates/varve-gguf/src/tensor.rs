//! A tensor's description and its bytes.

use varve_quant::Format;

use crate::{Bytes, Error, Result};

/// What the header says of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// The name, unique in a model.
    pub name: String,
    /// The dimensions, row length first.
    pub shape: Vec<usize>,
    /// How the values are stored.
    pub format: Format,
}

impl TensorInfo {
    /// The size of the data; `None` if rows are not whole blocks or the size overflows.
    pub fn byte_len(&self) -> Option<usize> {
        let (&row, outer) = self.shape.split_first().unwrap_or((&1, &[]));
        outer.iter().try_fold(self.format.row_bytes(row)?, |bytes, &count| bytes.checked_mul(count))
    }
}

/// A tensor of an open model.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name, shape and format.
    pub info: TensorInfo,
    /// Exactly [`TensorInfo::byte_len`] bytes, row after row.
    pub data: Bytes,
}

impl Tensor {
    /// As [`Bytes::read_at`], with an error that names the tensor.
    pub fn read_at(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let unreadable = |cause| Error::Unreadable { tensor: self.info.name.clone(), cause };
        self.data.read_at(offset, buffer).map_err(unreadable)
    }
}
