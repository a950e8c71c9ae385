//! Which rows of the n-gram table a token uses.

use varve_device::NgramTable;

/// Appends the rows for the last of `tokens`, one per head. The tokens before it are its context; only the
/// last [`ngram_context`] of them matter.
pub fn push_ngram_rows(table: &NgramTable, tokens: &[u32], rows: &mut Vec<usize>) {
    let mut earlier = tokens.iter().rev().copied();
    let present = earlier.next().unwrap_or(table.boundary_token);
    // Tokens before a boundary token count as boundary tokens, and so do those before the start of the sequence.
    let context = earlier.take_while(|&token| token != table.boundary_token);
    let context = context.chain(std::iter::repeat(table.boundary_token));

    let mut hash = u64::from(present).wrapping_mul(table.multipliers[0]);
    let mut heads = table.head_offsets.iter().zip(&table.head_sizes);
    for (token, &multiplier) in context.zip(&table.multipliers[1..]) {
        hash ^= u64::from(token).wrapping_mul(multiplier);
        let of_this_length = heads.by_ref().take(table.heads_per_ngram);
        rows.extend(of_this_length.map(|(first, size)| (first + hash % size) as usize));
    }
}

/// How many earlier tokens a token's rows depend on.
pub fn ngram_context(table: &NgramTable) -> usize {
    table.multipliers.len() - 1
}

#[cfg(test)]
mod tests {
    use varve_device::Matrix;
    use varve_quant::Format;

    use super::*;

    const BOUNDARY: u32 = 9;

    fn rows(tokens: &[u32]) -> Vec<usize> {
        let table = NgramTable {
            table: Matrix::new(Format::F32, 0, 1, Vec::new().into()),
            scale: 1.0,
            multipliers: vec![3, 5, u64::MAX],
            heads_per_ngram: 2,
            head_offsets: vec![0, 100, 200, 300],
            head_sizes: vec![7, 11, 13, 17],
            boundary_token: BOUNDARY,
        };
        let mut rows = Vec::new();
        push_ngram_rows(&table, tokens, &mut rows);
        rows
    }

    #[test]
    fn pairs_and_triples_have_their_own_heads() {
        let pair: u64 = (6 * 3) ^ (4 * 5);
        let triple = pair ^ (u64::MAX - 1);
        let expected = [pair % 7, 100 + pair % 11, 200 + triple % 13, 300 + triple % 17];
        assert_eq!(rows(&[1, 2, 4, 6]), expected.map(|row| row as usize));
    }

    #[test]
    fn a_boundary_hides_the_context_but_not_as_the_present_token() {
        assert_eq!(rows(&[2, BOUNDARY, 6]), rows(&[6]));
        assert_eq!(rows(&[BOUNDARY, 4, 6]), rows(&[4, 6]));
        assert_ne!(rows(&[2, 4, BOUNDARY]), rows(&[BOUNDARY]));
    }
}
