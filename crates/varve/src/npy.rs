//! Writes a float32 matrix in NumPy's `.npy` format, row by row.

use std::io::{self, Write};

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
const ALIGNMENT: usize = 64;

/// Writes what comes before the rows.
pub fn write_header(out: &mut impl Write, rows: usize, columns: usize) -> io::Result<()> {
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    let start = MAGIC.len() + size_of::<u16>();
    let len = (start + fields.len() + 1).next_multiple_of(ALIGNMENT) - start;
    out.write_all(MAGIC)?;
    out.write_all(&(len as u16).to_le_bytes())?;
    writeln!(out, "{fields:0$}", len - 1)
}

/// Writes the next row.
pub fn write_row(out: &mut impl Write, row: &[f32]) -> io::Result<()> {
    let bytes: Vec<[u8; 4]> = row.iter().map(|value| value.to_le_bytes()).collect();
    out.write_all(bytes.as_flattened())
}
