//! What holds on Linux and on Windows alike.

#![cfg(any(target_os = "linux", windows))]

use std::fs::{self, File};
use std::hint::black_box;
use std::io::ErrorKind;

use super::system::read_exact_at;
use super::*;

#[test]
fn moving_off_processors_leaves_the_affinity_as_it_was() {
    let allowed = processors();
    let numbers: Vec<_> = allowed.iter().map(|processor| processor.number).collect();
    for spared in [0, 1] {
        move_off(&numbers[spared..]);
        assert_eq!(processors(), allowed);
    }
}

#[test]
fn memory_is_counted_in_bytes() {
    const TOUCHED: u64 = 32 << 20;
    black_box(vec![1u8; TOUCHED as usize]);
    let installed = installed_ram_bytes().unwrap();
    for bytes in [peak_resident_bytes(), available_ram_bytes()] {
        assert!((TOUCHED..=installed).contains(&bytes.unwrap()), "{bytes:?} of {installed}");
    }
}

#[test]
fn a_read_past_the_end_fails() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("file"), b"abcde").unwrap();
    let file = File::open(folder.path().join("file")).unwrap();
    let mut buffer = [0; 3];
    read_exact_at(&file, &mut buffer, 2).unwrap();
    assert_eq!(&buffer, b"cde");
    assert_eq!(read_exact_at(&file, &mut buffer, 3).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}
