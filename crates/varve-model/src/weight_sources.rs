//! Where a model's weights come from.

use std::sync::Arc;

use varve_gguf::{Bytes, Gguf};
use varve_os::MappedFile;

/// The files and buffers that hold a set of weights.
#[derive(Clone, Debug, Default)]
pub struct WeightSources {
    /// The files with tensors, in the order of the shards.
    pub files: Vec<Arc<MappedFile>>,
    /// The tensors of a GGUF that was read from memory.
    pub in_memory: Vec<Bytes>,
    /// Matrices whose rows a file stores in another order. The CPU must [load](Bytes::load) them before it runs.
    pub gathered: Vec<Bytes>,
}

impl WeightSources {
    pub(crate) fn of(gguf: &Gguf) -> Self {
        let mut sources = Self::default();
        sources.add(gguf);
        sources
    }

    pub(crate) fn add(&mut self, gguf: &Gguf) {
        let files = gguf.mapped_files();
        if files.is_empty() {
            self.in_memory.extend(gguf.tensors().iter().map(|tensor| tensor.data.clone()));
        }
        self.files.extend(files);
    }
}
