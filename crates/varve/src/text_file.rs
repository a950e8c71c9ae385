//! Text as editors save it: UTF-8 with or without a mark, or Notepad's UTF-16, with any line ending.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail};

/// The text of a file, or of standard input, with `\n` between its lines.
pub fn read(file: Option<&Path>) -> Result<String> {
    let mut bytes = Vec::new();
    let read = match file {
        Some(path) => fs::read(path).map(|all| bytes = all),
        None => io::Read::read_to_end(&mut io::stdin(), &mut bytes).map(drop),
    };
    let name = file.map_or("standard input".into(), Path::to_string_lossy);
    read.map_err(Into::into).and_then(|()| decode(&bytes)).with_context(|| format!("cannot read {name}"))
}

fn decode(bytes: &[u8]) -> Result<String> {
    let text = match bytes {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes)?,
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => text.to_owned(),
            Err(error) => bail!("line {} is not UTF-8; {ADVICE}", line_at(rest, error.valid_up_to())),
        },
    };
    // UTF-16 without a mark passes for UTF-8, with a zero beside every letter.
    if let Some(at) = text.find('\0') {
        bail!("line {} holds a zero byte; {ADVICE}", line_at(text.as_bytes(), at));
    }
    Ok(text.replace("\r\n", "\n"))
}

const ADVICE: &str = "save the text as UTF-8";

fn line_at(text: &[u8], offset: usize) -> usize {
    text[..offset].split(|&byte| byte == b'\n').count()
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, rest) = bytes.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
    text.ok().filter(|_| rest.is_empty()).with_context(|| format!("its UTF-16 is damaged; {ADVICE}"))
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let units = || "\u{feff}é\r\n𝄞".encode_utf16();
        let [little, big] =
            [u16::to_le_bytes, u16::to_be_bytes].map(|order| units().flat_map(order).collect::<Vec<_>>());
        for saved in ["é\n𝄞".as_bytes(), "\u{feff}é\r\n𝄞".as_bytes(), &little, &big] {
            assert_eq!(decode(saved).unwrap(), "é\n𝄞");
        }
    }

    #[test]
    fn what_is_no_text_is_refused() {
        for (saved, cause) in
            [(&b"a\nb\xe9\n"[..], "line 2 is not"), (b"a\0\n\0", "line 1 holds"), (b"\xff\xfea", "UTF-16")]
        {
            assert!(decode(saved).unwrap_err().to_string().contains(cause));
        }
    }
}
