//! Byte-level BPE spells each byte as one printable character: itself where it prints, and otherwise the
//! next code point from 256 on.

const FIRST_SUBSTITUTE: usize = 256;

/// The byte of each character of the alphabet, by code point.
const BYTES: [Option<u8>; FIRST_SUBSTITUTE + 68] = {
    let mut bytes = [None; _];
    let mut byte = 0;
    let mut substitute = FIRST_SUBSTITUTE;
    while byte < 256 {
        if matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..) {
            bytes[byte] = Some(byte as u8);
        } else {
            bytes[substitute] = Some(byte as u8);
            substitute += 1;
        }
        byte += 1;
    }
    bytes
};

/// Every character of the alphabet with its byte.
pub fn characters() -> impl Iterator<Item = (char, u8)> {
    ('\0'..).zip(BYTES).filter_map(|(character, byte)| Some((character, byte?)))
}

/// Appends the bytes that `spelling` stands for. A character outside the alphabet stands for itself.
pub fn decode_into(spelling: &str, out: &mut Vec<u8>) {
    for character in spelling.chars() {
        match BYTES.get(character as usize) {
            Some(&Some(byte)) => out.push(byte),
            _ => out.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}
