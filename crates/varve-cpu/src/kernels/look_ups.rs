//! A decoder's look-ups in its codebook.
//!
//! The cores that lack VNNI also gather slowly, so there scalar code finds the entries, in memory. The vector unit
//! waits long for such stores. For it to wait only once per block, the decoder runs twice: the first pass notes the
//! indices, and the second reads the entries. The compiler drops from each pass what serves only the other.

use super::codebook_formats::Codebook;
use super::vector::{Words, index_pairs};

/// The most look-ups in a block.
pub(super) const MAX_LOOK_UPS: usize = 16;

pub(super) struct LookUps<'a, V> {
    /// The indices of each look-up, and then its entries.
    notes: &'a mut [[V; 2]; MAX_LOOK_UPS],
    /// Look-ups so far in this pass.
    count: usize,
    /// The codebook's entries, which cover every index that is noted.
    entries: &'static [u32],
    pub is_noting: bool,
}

impl<'a, V: Words> LookUps<'a, V> {
    #[inline(always)]
    pub fn new(notes: &'a mut [[V; 2]; MAX_LOOK_UPS]) -> Self {
        LookUps { notes, count: 0, entries: &[], is_noting: false }
    }

    /// [`Words::look_up`], whose result means nothing in the first pass. A block uses a single codebook.
    #[inline(always)]
    pub fn get<const N: usize>(&mut self, book: &'static Codebook<N>, low: V, high: V) -> [V; 2] {
        if V::HAS_VNNI {
            return V::look_up(book, low, high);
        }
        let note = &mut self.notes[self.count];
        self.count += 1;
        if self.is_noting {
            assert!(self.entries.len() <= N);
            (*note, self.entries) = (index_pairs::<V, N>(low, high), &book.entries);
        }
        *note
    }

    #[inline(always)]
    pub fn begin_noting(&mut self) {
        (self.count, self.entries, self.is_noting) = (0, &[], true);
    }

    /// Replaces the noted indices by their entries.
    #[inline(always)]
    pub fn begin_reading(&mut self) {
        for note in &mut self.notes[..self.count] {
            for place in 0..2 * V::LANES {
                // SAFETY: a vector is `V::LANES` words, and `get` has kept each index within `entries`. The
                // accesses are volatile so that the compiler does not turn them back into vector code.
                unsafe {
                    let word = note.as_mut_ptr().cast::<u32>().add(place);
                    let both = word.read_volatile() as usize;
                    let entry = |index| *self.entries.get_unchecked(index);
                    word.write_volatile(entry(both & 0xFFFF) | entry(both >> 16) << 16);
                }
            }
        }
        (self.count, self.is_noting) = (0, false);
    }
}
