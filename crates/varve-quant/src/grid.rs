//! Expands the compact spelling of the codebooks at compile time.

/// Parses `N` hexadecimal numbers, each preceded by white space, into entries of `width` bytes.
const fn expand<const N: usize>(levels: &[i8], text: &str, width: usize) -> [u64; N] {
    let text = text.as_bytes();
    let mut grid = [0; N];
    let mut entry = 0;
    let mut at = 0;
    while entry < N {
        while text[at].is_ascii_whitespace() {
            at += 1;
        }
        let mut number = 0;
        while at < text.len()
            && let Some(digit) = (text[at] as char).to_digit(16)
        {
            number = 16 * number + digit as usize;
            at += 1;
        }
        let mut place = 0;
        while place < width {
            grid[entry] |= (levels[number % levels.len()] as u8 as u64) << (8 * place);
            number /= levels.len();
            place += 1;
        }
        entry += 1;
    }
    assert!(at == text.len(), "the codebook has more entries than its type says");
    grid
}

pub(crate) const fn grid_of_8<const N: usize>(levels: &[i8], text: &str) -> [u64; N] {
    expand(levels, text, 8)
}

pub(crate) const fn grid_of_4<const N: usize>(levels: &[i8], text: &str) -> [u32; N] {
    let wide: [u64; N] = expand(levels, text, 4);
    let mut grid = [0; N];
    let mut entry = 0;
    while entry < N {
        grid[entry] = wide[entry] as u32;
        entry += 1;
    }
    grid
}
