//! Checked access to a model's metadata and tensors.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;
use std::ops::RangeInclusive;

use sha2::{Digest, Sha256};
use varve_device::{Affine, Matrix, Vector};
use varve_gguf::{Bytes, FromValue, Gguf, Metadata, Tensor, Writer};

use crate::rope::Unscaled;
use crate::{Error, Result};

/// The largest width or count of heads, so that a product of three cannot overflow.
const MAX_SIZE: usize = 1 << 20;
/// As in llama.cpp. Some work is done for each pair of a layer and a tensor, which a file must not be able to multiply.
const MAX_BLOCKS: usize = 512;
/// Values decoded from the start of each matrix to see that it is finite: whole blocks of every format.
const SAMPLED_VALUES: usize = 256;

/// Parts of tensors' names as llama.cpp writes them, and as Ollama does for some architectures.
const OLLAMA_NAMES: [(&str, &str); 4] = [
    (".ssm_dt.bias", ".ssm_dt"),
    (".attn_sinks.weight", ".attn_sinks"),
    (".attn_output.", ".attn_out."),
    (".post_attention_norm.", ".ffn_norm."),
];

/// A GGUF, with keys named relative to its architecture.
pub struct Source<'a> {
    gguf: &'a Gguf,
    architecture: &'a str,
    /// The tensors that the program takes, or leaves out on purpose.
    used: RefCell<HashSet<&'a str>>,
    read_keys: RefCell<HashSet<String>>,
    gathered: RefCell<Vec<Bytes>>,
    rope: OnceCell<Unscaled>,
}

impl<'a> Source<'a> {
    pub fn new(gguf: &'a Gguf, architecture: &'a str) -> Self {
        Self {
            gguf,
            architecture,
            used: RefCell::default(),
            read_keys: RefCell::default(),
            gathered: RefCell::default(),
            rope: OnceCell::new(),
        }
    }

    pub fn metadata(&self) -> &'a Metadata {
        self.gguf.metadata()
    }

    pub fn architecture(&self) -> &'a str {
        self.architecture
    }

    pub fn full_key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.read_keys.borrow_mut().insert(key.to_owned());
        Ok(self.metadata().get(&self.full_key(key))?)
    }

    pub fn optional<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.read_keys.borrow_mut().insert(key.to_owned());
        Ok(self.metadata().optional(&self.full_key(key))?)
    }

    pub fn has_read(&self, key: &str) -> bool {
        self.read_keys.borrow().contains(key)
    }

    /// Returns an error that names `key`, unless `holds`. In the message, `rule` follows "but must be".
    pub fn require(&self, holds: bool, key: &str, rule: impl Into<String>) -> Result<()> {
        if holds { Ok(()) } else { Err(invalid(self.metadata(), &self.full_key(key), rule)) }
    }

    pub fn within(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let value = self.get(key)?;
        self.require(range.contains(&value), key, format!("from {} to {}", range.start(), range.end()))?;
        Ok(value)
    }

    /// A width or a count, which is never 0.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.within(key, 1..=MAX_SIZE)
    }

    /// An array with a value for each layer.
    pub fn for_each_layer<T>(&self, key: &str, layers: usize) -> Result<Vec<T>>
    where
        Vec<T>: FromValue<'a>,
    {
        let values: Vec<T> = self.get(key)?;
        self.require(
            values.len() == layers,
            key,
            format!("an array with a value for each of the {layers} layers"),
        )?;
        Ok(values)
    }

    /// One size for all layers, or an array with one for each.
    pub fn size_for_each_layer(&self, key: &str, layers: usize) -> Result<Vec<usize>> {
        if self.get::<Vec<usize>>(key).is_err() {
            return Ok(vec![self.size(key)?; layers]);
        }
        let sizes: Vec<usize> = self.for_each_layer(key, layers)?;
        self.require(
            sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)),
            key,
            format!("from 1 to {MAX_SIZE}"),
        )?;
        Ok(sizes)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        if default > 0 && self.optional::<usize>(key)?.is_none() { Ok(default) } else { self.size(key) }
    }

    pub fn positive(&self, key: &str) -> Result<f32> {
        let value: f32 = self.get(key)?;
        self.require(value > 0.0, key, "above 0")?;
        Ok(value)
    }

    /// A factor that may be left out, which llama.cpp also spells as 0.
    pub fn factor_or(&self, key: &str, default: f32) -> Result<f32> {
        if self.optional::<f32>(key)?.is_none_or(|value| value == 0.0) {
            Ok(default)
        } else {
            self.positive(key)
        }
    }

    /// Reads `block_count`. Every block has tensors, so the count cannot exceed the number of those.
    pub fn block_count(&self) -> Result<usize> {
        self.within("block_count", 1..=self.gguf.tensors().len().min(MAX_BLOCKS))
    }

    /// The tensors whose names start with `prefix`.
    pub fn weights(&self, prefix: impl Into<String>) -> Weights<'_, 'a> {
        Weights { source: self, prefix: prefix.into() }
    }

    /// A matrix of the listed rows of another. Its bytes are copied only when they are read, so planning reads none.
    pub fn gather_rows(&self, matrix: &Matrix, rows: Vec<usize>) -> Matrix {
        let count = rows.len();
        let row_bytes = matrix.row_bytes();
        let stored = matrix.bytes.clone();
        let bytes = Bytes::computed(count * row_bytes, move |mut offset, mut out| {
            while !out.is_empty() {
                let column = offset % row_bytes;
                let piece;
                (piece, out) = out.split_at_mut(out.len().min(row_bytes - column));
                stored.read_at(rows[offset / row_bytes] * row_bytes + column, piece)?;
                offset += piece.len();
            }
            Ok(())
        });
        self.gathered.borrow_mut().push(bytes.clone());
        Matrix { rows: count, bytes, ..matrix.clone() }
    }

    /// The bytes of the matrices that [`Self::gather_rows`] has given.
    pub fn gathered(&self) -> Vec<Bytes> {
        self.gathered.borrow().clone()
    }

    /// Notes the rope as the architecture has read it, so that a user can scale it anew.
    pub fn keep_rope(&self, rope: Unscaled) {
        self.rope.get_or_init(|| rope);
    }

    pub fn rope(&self) -> Unscaled {
        self.rope.get().expect("every architecture reads a `Shape`").clone()
    }

    pub fn has_any(&self, prefix: &str) -> bool {
        self.names().any(|name| name.starts_with(prefix))
    }

    /// Marks the tensors whose names start with `prefix` as left out on purpose.
    pub fn skip(&self, prefix: &str) {
        self.used.borrow_mut().extend(self.names().filter(|name| name.starts_with(prefix)));
    }

    pub fn unused_tensors(&self) -> Vec<&'a str> {
        let used = self.used.borrow();
        self.names().filter(|name| !used.contains(name)).collect()
    }

    /// A hash of the header and of each tensor's first bytes. It names stored files, so no build may change it.
    pub fn fingerprint(&self) -> Result<u64> {
        let tensors = self.gguf.tensors().iter().filter(|tensor| !tensor.data.is_empty());
        let infos: Vec<_> = tensors.clone().map(|tensor| tensor.info.clone()).collect();
        let mut bytes = Vec::new();
        // The writer can serialize any header that was read, once its empty tensors are left out.
        drop(Writer::new(&mut bytes, self.metadata(), &infos));
        for tensor in tensors {
            let mut start = vec![0; tensor.data.len().min(SAMPLED_VALUES)];
            tensor.read_at(0, &mut start)?;
            bytes.extend(start);
        }
        Ok(Sha256::digest(bytes)[..8].iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn names(&self) -> impl Iterator<Item = &'a str> {
        self.gguf.tensors().iter().map(|tensor| tensor.info.name.as_str())
    }
}

/// The error for a key, named in full, whose value breaks `rule`.
pub fn invalid(metadata: &Metadata, key: &str, rule: impl Into<String>) -> Error {
    let found = metadata.value(key).map_or("absent".to_owned(), ToString::to_string);
    Error::Value { key: key.to_owned(), found, rule: rule.into() }
}

/// Tensors under a prefix such as `blk.3.`. Shapes are in the file's order, row length first.
pub struct Weights<'s, 'a> {
    source: &'s Source<'a>,
    prefix: String,
}

impl<'a> Weights<'_, 'a> {
    pub fn has(&self, name: &str) -> bool {
        self.tensor(name).is_ok()
    }

    /// The second dimension of a matrix whose height only the file knows.
    pub fn rows(&self, name: &str) -> Result<usize> {
        Ok(self.tensor(name)?.info.shape.get(1).map_or(1, |&rows| rows.max(1)))
    }

    /// A tensor as rows of `shape[0]` values; further dimensions are stacked.
    pub fn matrix<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Matrix> {
        let tensor = self.shaped(name, &shape)?;
        let format = tensor.info.format;
        decode_start(tensor, SAMPLED_VALUES.min(shape[0]).next_multiple_of(format.block_values()))?;
        Ok(Matrix::new(format, shape[1..].iter().product(), shape[0], tensor.data.clone()))
    }

    /// A matrix with the scale and the bias that the file may have for it.
    pub fn linear(&self, name: &str, shape: [usize; 2]) -> Result<Matrix> {
        let weights = self.matrix(name, shape)?;
        Ok(Matrix { affine: self.affine(name, shape[1], 1)?, ..weights })
    }

    /// A matrix with the scale that the file may have for it. A bias stays unused, so the file is refused.
    pub fn scaled(&self, name: &str, shape: [usize; 2]) -> Result<Matrix> {
        let weights = self.matrix(name, shape)?;
        Ok(Matrix { affine: Affine { scales: self.scales(name, 1)?, biases: None }, ..weights })
    }

    /// The scales and biases of a stack of `count` matrices with `rows` rows each.
    pub fn affine(&self, name: &str, rows: usize, count: usize) -> Result<Affine> {
        Ok(Affine {
            scales: self.scales(name, count)?,
            biases: self.optional(&format!("{name}.bias"), [rows, count])?,
        })
    }

    pub fn scales(&self, name: &str, count: usize) -> Result<Option<Vector>> {
        // That is the scale with which an engine would round the activations to 4 bits. Ours have 8 bits, with scales
        // of their own.
        if let Ok(tensor) = self.tensor(&format!("{name}.input_scale")) {
            self.source.used.borrow_mut().insert(&tensor.info.name);
        }
        self.optional(&format!("{name}.scale"), [count])
    }

    /// A small tensor that the file need not have.
    pub fn optional<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Option<Vector>> {
        self.has(name).then(|| self.vector(name, shape)).transpose()
    }

    /// A small tensor, decoded.
    pub fn vector<const N: usize>(&self, name: &str, shape: [usize; N]) -> Result<Vector> {
        Ok(decode_start(self.shaped(name, &shape)?, shape.iter().product())?.into())
    }

    /// Matrices with one input, given by name and rows. A converter may have stacked them as `merged`.
    pub fn stacked<const N: usize>(
        &self,
        merged: &str,
        columns: usize,
        parts: [(&str, usize); N],
    ) -> Result<[Matrix; N]> {
        self.stacked_as(Self::linear, merged, columns, parts)
    }

    /// As [`Self::stacked`], with each tensor taken by `read`.
    pub fn stacked_as<const N: usize>(
        &self,
        read: fn(&Self, &str, [usize; 2]) -> Result<Matrix>,
        merged: &str,
        columns: usize,
        parts: [(&str, usize); N],
    ) -> Result<[Matrix; N]> {
        let total = parts.iter().map(|&(_, rows)| rows).sum();
        let stack = self.has(merged).then(|| read(self, merged, [columns, total])).transpose()?;
        let mut matrices = Vec::with_capacity(N);
        let mut start = 0;
        for (name, rows) in parts {
            matrices.push(match &stack {
                Some(stack) => stack.slice_rows(start..start + rows),
                None => read(self, name, [columns, rows]).map_err(|error| self.or_merged(error, merged))?,
            });
            start += rows;
        }
        Ok(std::array::from_fn(|part| matrices[part].clone()))
    }

    /// Adds to the error for a missing tensor that it could also have been a part of `merged`.
    pub fn or_merged(&self, error: Error, merged: &str) -> Error {
        match error {
            Error::MissingTensor(part) => Error::MissingMerged { part, merged: self.full_name(merged) },
            other => other,
        }
    }

    /// `name` leaves out the ending `.weight`, which nearly all tensors have.
    fn full_name(&self, name: &str) -> String {
        let is_whole = name == "ssm_a"
            || [".bias", ".scale", ".input_scale", ".weight.1"].iter().any(|end| name.ends_with(end));
        format!("{}{name}{}", self.prefix, if is_whole { "" } else { ".weight" })
    }

    fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        let full = self.full_name(name);
        let as_in_ollama = || {
            let (usual, own) = OLLAMA_NAMES.iter().find(|(usual, _)| full.contains(usual))?;
            self.source.gguf.tensor(&full.replace(usual, own))
        };
        self.source.gguf.tensor(&full).or_else(as_in_ollama).ok_or(Error::MissingTensor(full))
    }

    fn shaped(&self, name: &str, shape: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.tensor(name)?;
        let found = &tensor.info.shape;
        // Converters differ in whether they keep trailing dimensions of 1.
        let dimension = |shape: &[usize], axis: usize| shape.get(axis).copied().unwrap_or(1);
        if (0..found.len().max(shape.len())).any(|axis| dimension(found, axis) != dimension(shape, axis)) {
            let tensor = tensor.info.name.clone();
            return Err(Error::Shape { tensor, found: found.clone(), expected: shape.to_vec() });
        }
        self.source.used.borrow_mut().insert(&tensor.info.name);
        Ok(tensor)
    }
}

/// The first `count` values, which are whole blocks, if they are all finite.
fn decode_start(tensor: &Tensor, count: usize) -> Result<Vec<f32>> {
    let format = tensor.info.format;
    let mut bytes = vec![0; count / format.block_values() * format.block_bytes()];
    tensor.read_at(0, &mut bytes)?;
    let mut values = vec![0.0; count];
    varve_quant::decode(format, &bytes, &mut values);
    if !values.iter().all(|value| value.is_finite()) {
        let problem = "holds NaN or infinite values".to_owned();
        return Err(varve_gguf::Error::Weights { tensor: tensor.info.name.clone(), problem }.into());
    }
    Ok(values)
}

// Windows does not let a mapped file shrink.
#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::Model;
    use crate::testing::Blueprint;

    #[test]
    fn a_failed_read_is_neither_taken_for_damage_nor_hashed() {
        let folder = tempfile::tempdir().unwrap();
        let path = Blueprint::granitemoe().file().write(folder.path());
        let gguf = Gguf::open(&path).unwrap();
        std::fs::write(&path, []).unwrap();
        for error in [Model::load(&gguf).err(), Source::new(&gguf, "granitemoe").fingerprint().err()] {
            let message = error.unwrap().to_string();
            assert!(
                message.starts_with("cannot read tensor `") && message.contains("has shrunk"),
                "{message}"
            );
        }
    }
}
