//! Text from bytes that arrive in arbitrary pieces.

/// Holds back an unfinished character. The pieces add up to `String::from_utf8_lossy` of all the bytes.
#[derive(Debug, Default)]
pub struct Utf8Stream {
    pending: Vec<u8>,
}

impl Utf8Stream {
    /// Takes more bytes, and gives the text that later ones cannot change.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.pending.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..settled).as_slice()).into_owned()
    }

    /// Whether the last byte belongs to a character that has not been given out yet.
    pub fn is_inside_character(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Ends the stream; a character that is still unfinished becomes U+FFFD.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_appears_with_its_last_byte() {
        let mut stream = Utf8Stream::default();
        assert_eq!(
            [b"a\xF0", b"\x9F\x8C", b"\x8A\xFF"].map(|bytes| stream.push(bytes)),
            ["a", "", "🌊\u{FFFD}"]
        );
        assert_eq!(stream.finish(), "");
    }

    #[test]
    fn cuts_never_change_the_text() {
        let bytes = b"a\xC3\xA9\xE4\xBD \xE4\xBD\xA0\x80\xED\xA0\x80\xF0\x9F\x8C\x8A\xF0\x9F\xC3";
        for first in 0..=bytes.len() {
            for second in first..=bytes.len() {
                let mut stream = Utf8Stream::default();
                let pieces = [&bytes[..first], &bytes[first..second], &bytes[second..]]
                    .map(|piece| stream.push(piece));
                assert_eq!(pieces.concat() + &stream.finish(), String::from_utf8_lossy(bytes));
            }
        }
    }
}
