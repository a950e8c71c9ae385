//! Text as editors save it: UTF-8 with or without a mark, or Notepad's UTF-16, with any line ending.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use encoding_rs::UTF_8;

/// The text of a file, or of standard input, with `\n` between its lines.
pub fn read(file: Option<&Path>) -> Result<String> {
    let bytes = match file {
        Some(path) => fs::read(path),
        None => {
            let mut bytes = Vec::new();
            io::Read::read_to_end(&mut io::stdin(), &mut bytes).map(|_| bytes)
        }
    };
    let name = file.map_or("standard input".into(), Path::to_string_lossy);
    bytes.map_err(Into::into).and_then(|bytes| decode(&bytes)).with_context(|| format!("cannot read {name}"))
}

/// A byte order mark selects UTF-16, and is removed.
fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    if is_malformed {
        let at = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        bail!("line {} is not {}; {ADVICE}", line_at(text.as_bytes(), at), encoding.name());
    }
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
