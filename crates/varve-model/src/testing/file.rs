//! A model file that a test can alter before it is written or loaded.

use std::fs;
use std::path::{Path, PathBuf};

use varve_gguf::{Gguf, Metadata, TensorInfo, Writer};

use crate::{Model, Result};

/// The contents of a GGUF.
#[derive(Clone, Debug, Default)]
pub struct ModelFile {
    /// Its keys and values.
    pub metadata: Metadata,
    /// Its tensors with their data.
    pub tensors: Vec<(TensorInfo, Vec<u8>)>,
}

impl ModelFile {
    /// The tensor with this full name.
    pub fn tensor_mut(&mut self, name: &str) -> &mut (TensorInfo, Vec<u8>) {
        self.tensors.iter_mut().find(|(info, _)| info.name == name).expect("the tensor exists")
    }

    /// The bytes of the file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let infos: Vec<_> = self.tensors.iter().map(|(info, _)| info.clone()).collect();
        let mut writer = Writer::new(Vec::new(), &self.metadata, &infos).expect("the header is valid");
        for (_, data) in &self.tensors {
            writer.write(data).expect("the data fits the tensors");
        }
        writer.finish().expect("the data fills the tensors")
    }

    /// The file, opened from memory.
    pub fn to_gguf(&self) -> Gguf {
        Gguf::from_bytes(self.to_bytes()).expect("a written file can be read")
    }

    /// Loads the file from memory.
    pub fn load(&self) -> Result<Model> {
        Model::load(&self.to_gguf())
    }

    /// Writes `model.gguf` into `folder`.
    pub fn write(&self, folder: &Path) -> PathBuf {
        self.write_as(folder.join("model.gguf"))
    }

    /// Writes `count` shards into `folder`. The first holds only metadata, as in some published models.
    pub fn write_shards(&self, folder: &Path, count: u16) -> Vec<PathBuf> {
        let border =
            |shard: u16| self.tensors.len() * usize::from(shard.saturating_sub(1)) / usize::from(count - 1);
        let write = |number: u16| {
            let mut metadata = if number == 0 { self.metadata.clone() } else { Metadata::default() };
            metadata.set("split.no", number);
            metadata.set("split.count", count);
            metadata.set("split.tensors.count", self.tensors.len() as i32);
            let shard =
                ModelFile { metadata, tensors: self.tensors[border(number)..border(number + 1)].to_vec() };
            shard.write_as(folder.join(format!("model-{:05}-of-{count:05}.gguf", number + 1)))
        };
        (0..count).map(write).collect()
    }

    fn write_as(&self, path: PathBuf) -> PathBuf {
        fs::write(&path, self.to_bytes()).expect("the folder is writable");
        path
    }
}
