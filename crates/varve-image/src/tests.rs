//! Against what transformers' processor makes of the files in `tests/data/images`.

use std::fs;
use std::path::Path;

use super::*;

fn data(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/images").join(name)).unwrap()
}

fn reader() -> Reader {
    Reader::new(8, 6..=30)
}

/// How far each byte is from transformers'.
fn differences(name: &str) -> Vec<u8> {
    let image = reader().read(&data(name)).unwrap();
    let expected = data(&format!("{name}.rgb"));
    assert_eq!(reader().measure(&data(name)).unwrap(), image.grid(), "{name}");
    assert_eq!(image.rgb().len(), expected.len(), "{name}");
    image.rgb().iter().zip(expected).map(|(got, expected)| got.abs_diff(expected)).collect()
}

#[test]
fn lossless_files_give_the_bytes_of_transformers() {
    let pngs = ["enlarged", "rounded", "shrunk", "grey", "alpha", "grey-alpha", "palette", "turned", "deep"];
    for name in pngs
        .map(|name| format!("{name}.png"))
        .iter()
        .map(String::as_str)
        .chain(["frames.gif", "lossless.webp"])
    {
        assert_eq!(differences(name).into_iter().max(), Some(0), "{name}");
    }
}

#[test]
fn lossy_files_differ_only_by_their_decoders_rounding() {
    for name in ["lossy.webp", "turned.jpg", "grey.jpg", "cmyk.jpg"] {
        let differences = differences(name);
        let total: usize = differences.iter().map(|&difference| usize::from(difference)).sum();
        assert!(total < differences.len(), "{name} is off by {total} in {} bytes", differences.len());
    }
}

#[test]
fn sizes_are_those_of_transformers() {
    for line in String::from_utf8(data("sizes.txt")).unwrap().lines() {
        let numbers: Vec<usize> = line.split(' ').map(|number| number.parse().unwrap()).collect();
        let grid = sizing::grid_for([numbers[0], numbers[1]], 32, &(64..=1024));
        assert_eq!([grid.columns, grid.rows], numbers[2..], "{line}");
    }
}

#[test]
fn no_image_passes_the_token_limit() {
    for size in [[1, 1], [1, 200], [31, 33], [100, 70], [20_000, 100], [5000, 4000]] {
        for tokens in [1..=1, 1..=7, 7..=7, 60..=64] {
            let grid = sizing::grid_for(size, 32, &tokens);
            assert!((1..=*tokens.end()).contains(&grid.tokens()), "{size:?} within {tokens:?} gets {grid:?}");
        }
    }
}

#[test]
fn a_header_alone_shows_that_a_image_is_too_large_or_too_narrow() {
    let stating = |width: u16, height: u16| {
        let mut gif = data("frames.gif");
        gif[6..10].copy_from_slice([width, height].map(u16::to_le_bytes).as_flattened());
        reader().measure(&gif)
    };
    assert!(matches!(stating(60_000, 50_000), Err(Error::TooLarge(60_000, 50_000))));
    assert!(matches!(stating(20, 4001), Err(Error::TooNarrow(20, 4001))));
    assert!(stating(8192, 8192).is_ok());
}

#[test]
fn a_damaged_file_is_refused_or_read_but_never_panics() {
    for other in [&b""[..], b"<svg/>", b"BM\0\0\0\0"] {
        assert!(matches!(reader().read(other), Err(Error::Format)));
    }
    for name in ["alpha.png", "turned.jpg", "grey.jpg", "lossy.webp", "lossless.webp"] {
        let file = data(name);
        for length in (0..file.len() - 20).step_by(37) {
            assert!(reader().read(&file[..length]).is_err(), "{name} cut at {length}");
        }
        for at in (0..file.len()).step_by(29) {
            let mut file = file.clone();
            file[at] ^= 0x15;
            if let Ok(image) = reader().read(&file) {
                assert_eq!(image.rgb().len(), 3 * 64 * image.grid().tokens());
            }
        }
    }
}

#[test]
fn a_file_that_comes_again_is_not_decoded_again() {
    let reader = reader();
    let file = data("grey.png");
    assert!(Arc::ptr_eq(&reader.read(&file).unwrap(), &reader.read(&file).unwrap()));
}

#[test]
fn owners_share_no_image_and_a_cancelled_read_leaves_none() {
    let reader = reader();
    let file = data("grey.png");
    let [first, second] = [1, 2].map(|owner| CacheKey::new(owner, &file));
    assert!(matches!(reader.read_cancellable(&file, second, &|| true), Err(Error::Cancelled)));
    let image = reader.read_cancellable(&file, first, &|| false).unwrap();
    assert_eq!([reader.cached(first), reader.cached(second)], [Some(image), None]);
}
