//! Reads safetensors files: a length, a JSON table of tensors, then their bytes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::Deserialize;
use varve_quant::{Format, decode};

use super::{files, has_extension};
use crate::{Error, Result};

/// The format's own limit.
const MAX_TABLE_BYTES: u64 = 100_000_000;

/// The tensors of all the safetensors files in a folder that have not been taken yet.
pub struct Checkpoint(BTreeMap<String, Source>);

/// A tensor that is known to lie within its file.
#[derive(Clone)]
pub struct Source {
    /// The outermost dimension first.
    pub shape: Vec<usize>,
    format: Format,
    value_bytes: usize,
    offset: u64,
    file: Rc<(File, PathBuf)>,
}

#[derive(Deserialize)]
struct Row {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut checkpoint = Checkpoint(BTreeMap::new());
        for path in files(folder)?.into_iter().filter(|path| has_extension(path, "safetensors")) {
            let file = File::open(&path).map_err(Error::file("read", &path))?;
            checkpoint.add(Rc::new((file, path.clone()))).map_err(|cause| Error::import(&path, cause))?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, file: Rc<(File, PathBuf)>) -> std::result::Result<(), Box<dyn std::error::Error>> {
        let (mut reader, mut length) = (&file.0, [0; 8]);
        let file_bytes = reader.metadata()?.len();
        let table_bytes = reader.read_exact(&mut length).map_or(u64::MAX, |()| u64::from_le_bytes(length));
        if table_bytes > MAX_TABLE_BYTES || 8 + table_bytes > file_bytes {
            return Err("it is truncated, or not a safetensors file".into());
        }
        let mut table = vec![0; table_bytes as usize];
        reader.read_exact(&mut table)?;
        let mut table: BTreeMap<String, serde_json::Value> = serde_json::from_slice(&table)?;
        table.remove("__metadata__");
        for (name, row) in table {
            let Row { dtype, shape, data_offsets: [start, end] } = serde_json::from_value(row)?;
            let (format, value_bytes) = match dtype.as_str() {
                "F32" => (Format::F32, 4),
                "F16" => (Format::F16, 2),
                "BF16" => (Format::Bf16, 2),
                _ => return Err(format!("tensor `{name}` is {dtype}, not F32, F16 or BF16").into()),
            };
            let bytes =
                shape.iter().try_fold(value_bytes as u64, |bytes, &size| bytes.checked_mul(size as u64));
            if bytes.is_none_or(|bytes| bytes == 0 || end.checked_sub(start) != Some(bytes)) {
                return Err(format!("the size of tensor `{name}` does not fit its shape {shape:?}").into());
            }
            if end > file_bytes - 8 - table_bytes {
                return Err(format!("it is truncated before the end of tensor `{name}`").into());
            }
            let source =
                Source { shape, format, value_bytes, offset: 8 + table_bytes + start, file: file.clone() };
            if self.0.insert(name.clone(), source).is_some() {
                return Err(format!("tensor `{name}` is in another file too").into());
            }
        }
        Ok(())
    }

    /// Removes a tensor that must exist with this shape.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> std::result::Result<Source, String> {
        let source = self.0.remove(name).ok_or_else(|| format!("tensor `{name}` is missing"))?;
        if source.shape != shape {
            return Err(format!(
                "tensor `{name}` is {:?}, but the configuration makes it {shape:?}",
                source.shape
            ));
        }
        Ok(source)
    }

    /// The names of the tensors that have not been taken.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}

impl Source {
    /// Some consecutive values, all finite.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let (file, path) = &*self.file;
        let (mut file, mut bytes) = (file, vec![0; range.len() * self.value_bytes]);
        let start = self.offset + (range.start * self.value_bytes) as u64;
        let read = file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(&mut bytes));
        read.map_err(Error::file("read", path))?;
        let mut values = vec![0.0; range.len()];
        decode(self.format, &bytes, &mut values);
        // Quantising would hide such a value.
        if !values.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(Error::import(path, format!("a weight after byte {start} is NaN or infinite")));
        }
        Ok(values)
    }
}
