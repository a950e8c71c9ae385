//! Writes a GGUF as a stream, so that no tensor has to be in memory whole.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use crate::header::{MAGIC, MAX_DIMENSIONS, alignment};
use crate::value::kind;
use crate::{Metadata, TensorInfo, Value};

const VERSION: u32 = 3;

/// Writes the header at once, then takes the tensors' data in order and pads between them.
#[derive(Debug)]
pub struct Writer<W> {
    out: W,
    /// Bytes of data still owed, and the padding after them, per unfinished tensor.
    owed: VecDeque<(usize, usize)>,
}

impl<W: Write> Writer<W> {
    /// Writes the header of a version 3 file.
    pub fn new(mut out: W, metadata: &Metadata, tensors: &[TensorInfo]) -> io::Result<Self> {
        let alignment = alignment(metadata).map_err(invalid)?;
        let mut header = [*MAGIC, VERSION.to_le_bytes()].concat();
        put_size(&mut header, tensors.len());
        put_size(&mut header, metadata.iter().len());
        for (key, value) in metadata.iter() {
            put_string(&mut header, key);
            header.extend(value.kind().to_le_bytes());
            put_value(&mut header, key, value)?;
        }
        let mut owed = VecDeque::new();
        let mut offset = 0;
        for tensor in tensors {
            let TensorInfo { name, shape, format } = tensor;
            let len = tensor.byte_len().filter(|&len| len > 0 && shape.len() <= MAX_DIMENSIONS);
            let len = len.ok_or_else(|| invalid(format!("tensor `{name}` cannot be {format} {shape:?}")))?;
            put_string(&mut header, name);
            header.extend((shape.len() as u32).to_le_bytes());
            shape.iter().for_each(|&size| put_size(&mut header, size));
            header.extend(format.id().to_le_bytes());
            put_size(&mut header, offset);
            let padded = len.next_multiple_of(alignment);
            owed.push_back((len, padded - len));
            offset += padded;
        }
        header.resize(header.len().next_multiple_of(alignment), 0);
        out.write_all(&header)?;
        Ok(Self { out, owed })
    }

    /// Appends tensor data, in pieces of any size.
    pub fn write(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let (left, padding) =
                self.owed.front_mut().ok_or_else(|| invalid("more data than the tensors hold".to_owned()))?;
            let (now, later) = data.split_at(data.len().min(*left));
            self.out.write_all(now)?;
            *left -= now.len();
            if *left == 0 {
                io::copy(&mut io::repeat(0).take(*padding as u64), &mut self.out)?;
                self.owed.pop_front();
            }
            data = later;
        }
        Ok(())
    }

    /// Checks that every tensor is complete, flushes, and returns the output.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.owed.is_empty() {
            return Err(invalid(format!("the data of the last {} tensors is incomplete", self.owed.len())));
        }
        self.out.flush()?;
        Ok(self.out)
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

fn put_size(out: &mut Vec<u8>, size: usize) {
    out.extend((size as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_size(out, text.len());
    out.extend(text.as_bytes());
}

fn put_value(out: &mut Vec<u8>, key: &str, value: &Value) -> io::Result<()> {
    match value {
        Value::U8(number) => out.extend(number.to_le_bytes()),
        Value::I8(number) => out.extend(number.to_le_bytes()),
        Value::U16(number) => out.extend(number.to_le_bytes()),
        Value::I16(number) => out.extend(number.to_le_bytes()),
        Value::U32(number) => out.extend(number.to_le_bytes()),
        Value::I32(number) => out.extend(number.to_le_bytes()),
        Value::U64(number) => out.extend(number.to_le_bytes()),
        Value::I64(number) => out.extend(number.to_le_bytes()),
        Value::F32(number) => out.extend(number.to_le_bytes()),
        Value::F64(number) => out.extend(number.to_le_bytes()),
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::String(text) => put_string(out, text),
        Value::Array(items) => {
            let kind = items.first().map_or(kind::I32, Value::kind);
            if items.iter().any(|item| item.kind() != kind) {
                return Err(invalid(format!("the array `{key}` mixes types")));
            }
            out.extend(kind.to_le_bytes());
            put_size(out, items.len());
            items.iter().try_for_each(|item| put_value(out, key, item))?;
        }
    }
    Ok(())
}
