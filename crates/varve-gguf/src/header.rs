//! Parses one GGUF file. Nothing is allocated for a count that the file is too short to hold.

use varve_quant::Format;

use crate::value::kind;
use crate::{Bytes, Fault, Metadata, Tensor, TensorInfo, Value};

type Result<T> = std::result::Result<T, Fault>;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
pub(crate) const MAX_DIMENSIONS: usize = 4;
const DEFAULT_ALIGNMENT: usize = 32;
const MAX_ALIGNMENT: usize = 1 << 20;
/// These bound the memory that the header of a large damaged file can claim. The largest known
/// vocabularies take under a million values and 20 MB.
const MAX_VALUES: usize = 1 << 23;
const MAX_HEADER_BYTES: usize = 1 << 29;
const MAX_ENTRIES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 1 << 16;
const MAX_NESTING: usize = 4;
/// The least that a key with its value, and a tensor's entry, take in the header.
const MIN_KEY_BYTES: usize = 13;
const MIN_TENSOR_BYTES: usize = 24;

/// A file whose metadata has been read, positioned at its table of tensors.
pub(crate) struct Header {
    pub metadata: Metadata,
    file: Bytes,
    table_start: usize,
    tensor_count: usize,
}

impl Header {
    pub fn parse(file: Bytes) -> Result<Self> {
        check_magic(&file)?;
        let mut reader = Reader::new(&file, MAGIC.len());
        let version = u32::from_le_bytes(reader.array()?);
        if !matches!(version, 2 | 3) {
            return Err(Fault::Version(version));
        }
        let tensor_count = reader.count("the number of tensors", MIN_TENSOR_BYTES, MAX_ENTRIES)?;
        let key_count = reader.count("the number of metadata keys", MIN_KEY_BYTES, MAX_ENTRIES)?;
        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            let key = reader.name("metadata key")?;
            if metadata.value(&key).is_some() {
                return Err(Fault::Header(format!("duplicate metadata key `{key}`")));
            }
            let kind = u32::from_le_bytes(reader.array()?);
            let value = reader.value(kind, &key, 0)?;
            metadata.set(key, value);
        }
        let table_start = reader.at;
        Ok(Self { metadata, file, table_start, tensor_count })
    }

    /// Reads the table of tensors and checks that each lies in the file, apart from the others.
    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        let alignment = alignment(&self.metadata).map_err(Fault::Header)?;
        let mut reader = Reader::new(&self.file, self.table_start);
        let mut entries: Vec<_> = (0..self.tensor_count).map(|_| reader.tensor()).collect::<Result<_>>()?;
        entries.sort_by_key(|&(_, offset)| offset);
        let data_start = reader.at.next_multiple_of(alignment);
        let mut free_from = data_start;
        let mut tensors = Vec::with_capacity(entries.len());
        for (info, offset) in entries {
            let TensorInfo { name, shape, format } = &info;
            let damaged = |problem: String| Fault::Header(format!("tensor `{name}` {problem}"));
            let len = info.byte_len().ok_or_else(|| {
                damaged(format!("has the shape {shape:?}, which is too large or not whole {format} blocks"))
            })?;
            let end = (data_start.checked_add(offset).and_then(|start| start.checked_add(len)))
                .ok_or_else(|| damaged(format!("has the offset {offset}, which is out of range")))?;
            if end > self.file.len() {
                let size = self.file.len();
                return Err(Fault::Truncated(format!("tensor `{name}` ends at byte {end} of only {size}")));
            }
            if !offset.is_multiple_of(alignment) {
                return Err(damaged(format!("has the offset {offset}, against an alignment of {alignment}")));
            }
            if end - len < free_from {
                let before = tensors.last().map_or("", |tensor: &Tensor| &tensor.info.name);
                return Err(damaged(format!("overlaps `{before}`: an offset, shape or type is wrong")));
            }
            free_from = end;
            tensors.push(Tensor { info, data: self.file.slice(end - len..end) });
        }
        Ok(tensors)
    }
}

/// The boundary that tensor data starts on.
pub(crate) fn alignment(metadata: &Metadata) -> std::result::Result<usize, String> {
    let stated = metadata.optional("general.alignment").map_err(|error| error.to_string())?;
    let alignment = stated.unwrap_or(DEFAULT_ALIGNMENT);
    if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
        return Err(format!("`general.alignment` is {alignment}, not a power of two up to {MAX_ALIGNMENT}"));
    }
    Ok(alignment)
}

/// Checks the magic bytes. The errors name what a failed download typically leaves behind.
fn check_magic(file: &[u8]) -> Result<()> {
    let start = &file[..file.len().min(64)];
    Err(Fault::NotGguf(match start {
        _ if start.starts_with(MAGIC) => return Ok(()),
        [] => "it is empty; download it again",
        _ if start.iter().all(|&byte| byte == 0) => "it starts with zeros, as an incomplete download does",
        _ if start.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer; run `git lfs pull`",
        _ if start.trim_ascii_start().starts_with(b"<") => "it is a web page (HTML); check the download link",
        _ => "it does not start with the magic bytes `GGUF`",
    }))
}

struct Reader<'a> {
    file: &'a [u8],
    at: usize,
    values_left: usize,
}

impl<'a> Reader<'a> {
    fn new(file: &'a [u8], at: usize) -> Self {
        Self { file, at, values_left: MAX_VALUES }
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = self.file[self.at..].get(..len);
        let bytes = bytes.ok_or_else(|| {
            Fault::Truncated(format!("it ends inside its header, at byte {}", self.file.len()))
        })?;
        self.at += len;
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    /// A 64-bit size. One beyond `usize` saturates, and so fails whichever bound it meets next.
    fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.array()?)).unwrap_or(usize::MAX))
    }

    /// The number of items that follow, each of at least `item_bytes`.
    fn count(&mut self, what: &str, item_bytes: usize, limit: usize) -> Result<usize> {
        let count = self.size()?;
        if count > (self.file.len() - self.at) / item_bytes {
            return Err(Fault::Truncated(format!("{what}, {count}, exceeds what the rest of it can hold")));
        }
        if count > limit {
            return Err(Fault::Header(format!("{what}, {count}, is too large")));
        }
        Ok(count)
    }

    fn string(&mut self, limit: usize) -> Result<String> {
        let len = self.count("the length of a string", 1, limit)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn name(&mut self, of: &str) -> Result<String> {
        let start = self.at;
        let name = self.string(MAX_NAME_BYTES.min(MAX_HEADER_BYTES.saturating_sub(start)))?;
        if name.is_empty() || name.contains('\0') {
            return Err(Fault::Truncated(format!("the {of} at byte {start} is empty or filled with zeros")));
        }
        Ok(name)
    }

    fn value(&mut self, kind: u32, key: &str, depth: usize) -> Result<Value> {
        Ok(match kind {
            kind::U8 => u8::from_le_bytes(self.array()?).into(),
            kind::I8 => i8::from_le_bytes(self.array()?).into(),
            kind::U16 => u16::from_le_bytes(self.array()?).into(),
            kind::I16 => i16::from_le_bytes(self.array()?).into(),
            kind::U32 => u32::from_le_bytes(self.array()?).into(),
            kind::I32 => i32::from_le_bytes(self.array()?).into(),
            kind::U64 => u64::from_le_bytes(self.array()?).into(),
            kind::I64 => i64::from_le_bytes(self.array()?).into(),
            kind::F32 => f32::from_le_bytes(self.array()?).into(),
            kind::F64 => f64::from_le_bytes(self.array()?).into(),
            kind::BOOL => (self.array()? != [0]).into(),
            kind::STRING => self.string(MAX_HEADER_BYTES.saturating_sub(self.at))?.into(),
            kind::ARRAY if depth < MAX_NESTING => {
                let kind = u32::from_le_bytes(self.array()?);
                let len = self.count(&format!("the length of the array `{key}`"), 1, self.values_left)?;
                self.values_left -= len;
                Value::Array((0..len).map(|_| self.value(kind, key, depth + 1)).collect::<Result<_>>()?)
            }
            kind::ARRAY => return Err(Fault::Header(format!("the arrays of `{key}` are nested too deeply"))),
            _ => return Err(Fault::Header(format!("metadata key `{key}` has the unknown type {kind}"))),
        })
    }

    /// A tensor's entry, with the offset of its data.
    fn tensor(&mut self) -> Result<(TensorInfo, usize)> {
        let name = self.name("tensor name")?;
        let dimensions = u32::from_le_bytes(self.array()?) as usize;
        if dimensions > MAX_DIMENSIONS {
            return Err(Fault::Header(format!("tensor `{name}` has too many dimensions ({dimensions})")));
        }
        let shape = (0..dimensions).map(|_| self.size()).collect::<Result<_>>()?;
        let id = u32::from_le_bytes(self.array()?);
        let Some(format) = Format::from_id(id) else { return Err(Fault::UnknownFormat { tensor: name, id }) };
        Ok((TensorInfo { name, shape, format }, self.size()?))
    }
}
