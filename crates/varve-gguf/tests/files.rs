//! Written files read back, and damaged ones give errors.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use varve_gguf::{Bytes, Gguf, Metadata, TensorInfo, Value, Writer};
use varve_quant::Format;

fn metadata() -> Metadata {
    let mut metadata = Metadata::default();
    let scalars: [Value; 8] = [
        1_u8.into(),
        (-2_i8).into(),
        3_u16.into(),
        (-4_i16).into(),
        5_u32.into(),
        (-6_i32).into(),
        7_u64.into(),
        (-8_i64).into(),
    ];
    for (index, value) in scalars.into_iter().enumerate() {
        metadata.set(format!("integer.{index}"), value);
    }
    metadata.set("general.alignment", 64_u32);
    metadata.set("single", 0.5_f32);
    metadata.set("double", 0.25_f64);
    metadata.set("flag", true);
    metadata.set("words", vec!["größe", ""]);
    metadata.set("nested", vec![vec![1_u8], vec![]]);
    metadata
}

fn info(name: &str, shape: &[usize], format: Format) -> TensorInfo {
    TensorInfo { name: name.to_owned(), shape: shape.to_vec(), format }
}

fn write(infos: &[TensorInfo], data: &[u8]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), &metadata(), infos).unwrap();
    data.chunks(1001).for_each(|piece| writer.write(piece).unwrap());
    writer.finish().unwrap()
}

fn small_file() -> (Vec<TensorInfo>, Vec<u8>, Vec<u8>) {
    let infos = vec![info("first", &[3], Format::F32), info("second", &[64, 2], Format::Q8_0)];
    let data: Vec<u8> = (0..12 + 4 * 34).collect();
    let file = write(&infos, &data);
    (infos, data, file)
}

fn message<T>(result: varve_gguf::Result<T>) -> String {
    result.err().expect("it should have failed").to_string()
}

#[test]
fn a_written_file_reads_back_from_disk() {
    let (infos, data, file) = small_file();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("Modèle.GGUF"), &file).unwrap();
    fs::write(folder.path().join("mmproj-F16.gguf"), "another kind of file").unwrap();
    let gguf = Gguf::open(folder.path()).unwrap();
    assert_eq!(gguf.metadata(), &metadata());
    assert_eq!(gguf.tensors().iter().map(|tensor| tensor.info.clone()).collect::<Vec<_>>(), infos);
    let second = &gguf.tensor("second").unwrap().data;
    assert_eq!((&**second, second.as_ptr() as usize % 64), (&data[12..], 0));

    for bytes in [second.slice(10..20), Bytes::from(data.clone()).slice(22..32)] {
        let mut read = [0; 4];
        bytes.read_at(6, &mut read).unwrap();
        assert_eq!(read, data[28..32]);
        assert!(bytes.read_at(7, &mut read).is_err());
    }
}

#[test]
fn metadata_needs_no_weights() {
    let (_, _, file) = small_file();
    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, &file[..file.len() - 150]).unwrap();
    assert_eq!(Gguf::read_metadata(&path).unwrap(), metadata());
    assert!(message(Gguf::open(&path)).contains("truncated"));
}

#[test]
fn getters_take_any_integer_width_and_name_the_key() {
    let metadata = metadata();
    let integers: Vec<i64> = (0..8).map(|index| metadata.get(&format!("integer.{index}")).unwrap()).collect();
    assert_eq!(integers, [1, -2, 3, -4, 5, -6, 7, -8]);
    assert_eq!(metadata.get::<f32>("double").unwrap(), 0.25);
    assert_eq!(metadata.get::<Vec<&str>>("words").unwrap(), ["größe", ""]);
    assert_eq!(metadata.optional::<bool>("absent").unwrap(), None);
    assert!(message(metadata.get::<bool>("absent")).contains("`absent`"));
    assert!(
        message(metadata.get::<usize>("integer.1"))
            .contains("`integer.1` must be an integer that fits usize, but is -2")
    );
}

#[test]
fn a_wrong_entry_names_its_tensor() {
    let (_, _, file) = small_file();
    // After the name: the number of dimensions, two sizes, the type and the offset.
    let entry = file.windows(6).position(|name| name == b"second").unwrap() + 6;
    let cases: [(usize, &[u8], &str); 7] = [
        (0, &[5], "too many dimensions"),
        (4, &[65], "not whole Q8_0 blocks"),
        (12, &[0xff; 8], "too large"),
        (20, &9999_u32.to_le_bytes(), "type 9999"),
        (24, &[0xff; 8], "out of range"),
        (24, &[65], "alignment"),
        (24, &[0], "overlaps `first`"),
    ];
    for (at, patch, cause) in cases {
        let mut damaged = file.clone();
        damaged[entry + at..][..patch.len()].copy_from_slice(patch);
        let message = message(Gguf::from_bytes(damaged));
        assert!(message.contains("`second`") && message.contains(cause), "{message}");
    }
}

#[test]
fn the_writer_insists_on_the_declared_sizes() {
    let writer = || Writer::new(Vec::new(), &metadata(), &[info("only", &[2], Format::F32)]).unwrap();
    assert!(writer().write(&[0; 9]).is_err());
    assert!(writer().finish().is_err());
    assert!(Writer::new(Vec::new(), &metadata(), &[info("ragged", &[33], Format::Q8_0)]).is_err());
}

#[test]
fn a_hole_in_a_large_tensor_is_found_but_padding_rows_pass() {
    const MIB: usize = 1 << 20;
    let check = |zeros: std::ops::Range<usize>| {
        let mut data = vec![1; 24 * MIB];
        data[zeros].fill(0);
        let file = write(&[info("table", &[256, 24 * 1024], Format::F32)], &data);
        Gguf::from_bytes(file).unwrap().check_weights()
    };
    assert!(check(23 * MIB..24 * MIB).is_ok());
    assert!(message(check(5 * MIB + 7..10 * MIB)).contains("`table`"));
}

#[test]
fn zeros_that_fill_whole_matrices_are_no_damage() {
    const MATRIX: usize = 64 * 128 * 4;
    const NORM: usize = 64 * 4;
    let infos = [
        info("gate.weight", &[64, 128], Format::F32),
        info("up.weight", &[64, 128], Format::F32),
        info("experts.weight", &[64, 128, 4], Format::F32),
        info("ffn_norm.weight", &[64], Format::F32),
        info("down.weight", &[64, 128], Format::F32),
    ];
    let is_sound = |zeros: std::ops::Range<usize>| {
        let mut data = vec![1; 7 * MATRIX + NORM];
        data[zeros].fill(0);
        Gguf::from_bytes(write(&infos, &data)).unwrap().check_weights().is_ok()
    };
    assert!(is_sound(MATRIX..2 * MATRIX), "one matrix");
    assert!(is_sound(0..6 * MATRIX), "several, up to a norm");
    assert!(is_sound(3 * MATRIX..6 * MATRIX), "three of four experts");
    assert!(is_sound(6 * MATRIX + NORM..7 * MATRIX + NORM), "the last matrix");
    assert!(is_sound(MATRIX - 2..2 * MATRIX + 2), "neighbouring values may have zero bytes");
    assert!(!is_sound(MATRIX - 1000..2 * MATRIX), "starts inside a tensor");
    assert!(!is_sound(MATRIX..2 * MATRIX + 1000), "ends inside one");
    assert!(!is_sound(3 * MATRIX - 1000..6 * MATRIX), "starts inside an expert");
    assert!(!is_sound(2 * MATRIX..7 * MATRIX + NORM), "covers a norm");
    assert!(!is_sound(6 * MATRIX..7 * MATRIX + NORM), "starts with a norm");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_opens_has_tensors_of_their_stated_size(edits: [(prop::sample::Index, u8); 2], cut in 0..800_usize) {
        let (_, _, mut file) = small_file();
        for (index, byte) in edits {
            *index.get_mut(&mut file) = byte;
        }
        file.truncate(if cut % 2 == 0 { cut } else { usize::MAX });
        if let Ok(gguf) = Gguf::from_bytes(file) {
            prop_assert!(gguf.tensors().iter().all(|tensor| tensor.info.byte_len() == Some(tensor.data.len())));
        }
    }
}
