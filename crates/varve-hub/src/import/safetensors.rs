//! Reads safetensors files: a length, a JSON table of tensors, then their bytes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use safetensors::tensor::{Dtype, Metadata};
use varve_quant::{Format, decode};

use super::{files, has_extension};
use crate::{Error, Result};

/// The format's own limit.
const MAX_TABLE_BYTES: u64 = 100_000_000;

/// The tensors of all the safetensors files in a folder that have not been taken yet.
pub struct SourceTensors(BTreeMap<String, Source>);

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

type Cause = Box<dyn std::error::Error>;

/// A tensor's place in its file.
struct TableRow {
    shape: Vec<usize>,
    format: Format,
    value_bytes: usize,
    offset: u64,
}

/// The length of the table, if a file's `start` gives a possible one.
fn table_bytes(start: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*start.first_chunk()?)).filter(|&bytes| bytes <= MAX_TABLE_BYTES)
}

/// Whether a file's `start` is enough for [`check_tensor_table`].
pub fn holds_tensor_table(start: &[u8]) -> bool {
    table_bytes(start).is_none_or(|bytes| 8 + bytes <= start.len() as u64)
}

/// Checks that the tensors of a file, of which only the `start` is known, are whole and of supported types.
pub fn check_tensor_table(start: &[u8], file_bytes: u64) -> std::result::Result<(), Cause> {
    parse_table(start, file_bytes).map(drop)
}

fn parse_table(file_start: &[u8], file_bytes: u64) -> std::result::Result<BTreeMap<String, TableRow>, Cause> {
    let table = table_bytes(file_start).and_then(|bytes| file_start.get(8..8 + bytes as usize));
    let table = table.ok_or("it is truncated, or not a safetensors file")?;
    let data_start = 8 + table.len() as u64;
    // `SafeTensors::read_metadata` wants the whole file in memory, but before a download only its start is known.
    // Parsing the table checks that the tensors are contiguous, and that each one's size fits its shape.
    let metadata: Metadata = serde_json::from_slice(table)?;
    if metadata.data_len() as u64 > file_bytes.saturating_sub(data_start) {
        return Err("it is truncated before the end of its last tensor".into());
    }
    let mut rows = BTreeMap::new();
    for (name, info) in BTreeMap::from_iter(metadata.tensors()) {
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => return Err(format!("tensor `{name}` is {other:?}, not F32, F16 or BF16").into()),
        };
        if info.shape.contains(&0) {
            return Err(format!("tensor `{name}` is empty").into());
        }
        let value_bytes = info.dtype.bitsize() / 8;
        let offset = data_start + info.data_offsets.0 as u64;
        rows.insert(name, TableRow { shape: info.shape.clone(), format, value_bytes, offset });
    }
    Ok(rows)
}

impl SourceTensors {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut tensors = SourceTensors(BTreeMap::new());
        for path in files(folder)?.into_iter().filter(|path| has_extension(path, "safetensors")) {
            let file = File::open(&path).map_err(Error::file("read", &path))?;
            tensors.add(Rc::new((file, path.clone()))).map_err(|cause| Error::import(&path, cause))?;
        }
        Ok(tensors)
    }

    fn add(&mut self, file: Rc<(File, PathBuf)>) -> std::result::Result<(), Cause> {
        let reader = &file.0;
        let file_bytes = reader.metadata()?.len();
        let mut start = Vec::new();
        reader.take(8).read_to_end(&mut start)?;
        reader.take(table_bytes(&start).unwrap_or(0)).read_to_end(&mut start)?;
        for (name, TableRow { shape, format, value_bytes, offset }) in parse_table(&start, file_bytes)? {
            let source = Source { shape, format, value_bytes, offset, file: Rc::clone(&file) };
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
        let mut file = file;
        let mut bytes = vec![0; range.len() * self.value_bytes];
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
