//! The contents of an index file, which describes one saved checkpoint.
//!
//! `docs/prefix-cache.md` describes the layout. All numbers are little-endian.

use varve_device::PAGE_TOKENS;

use super::block_refs::BlockRefs;
use super::block_refs::Id;
use super::identity::Stamp;
use crate::CacheSalt;

/// Stands for the pending token of a checkpoint that has none.
const NO_TOKEN: u32 = u32::MAX;
/// Stands for the state of a model that has no recurrent layers.
const NO_STATE: Id = 0;

/// Whose checkpoint it is, how its blocks are laid out, and which weights computed it.
#[derive(Clone, Debug)]
pub struct Provenance {
    pub salt: CacheSalt,
    /// A hash of the layouts that the layers' back ends have declared.
    pub layout: u64,
    pub weights: Vec<Stamp>,
}

#[derive(Debug)]
pub struct Index {
    /// `None` in version 1, which did not record it.
    pub provenance: Option<Provenance>,
    pub tokens: Vec<u32>,
    pub pending_token: Option<u32>,
    pub refs: BlockRefs,
}

impl Index {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Some(Provenance { salt, layout, weights }) = &self.provenance {
            bytes.extend(salt.0);
            bytes.extend(layout.to_le_bytes());
            bytes.extend((weights.len() as u32).to_le_bytes());
            bytes.extend(weights.iter().flat_map(|stamp| stamp.to_le_bytes()));
        }
        bytes.extend((self.tokens.len() as u32).to_le_bytes());
        bytes.extend(self.pending_token.unwrap_or(NO_TOKEN).to_le_bytes());
        bytes.extend(self.tokens.iter().flat_map(|token| token.to_le_bytes()));
        bytes.extend(self.refs.state.unwrap_or(NO_STATE).to_le_bytes());
        bytes.extend(self.refs.pages.iter().flat_map(|id| id.to_le_bytes()));
        bytes
    }

    /// `None` if the bytes are no index of that version.
    pub fn decode(version: u32, bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let mut provenance = None;
        if version >= 2 {
            let salt = CacheSalt(reader.array()?);
            let layout = u64::from_le_bytes(reader.array()?);
            let files = u32::from_le_bytes(reader.array()?) as usize;
            provenance =
                Some(Provenance { salt, layout, weights: reader.numbers(files, u64::from_le_bytes)? });
        }
        let count = u32::from_le_bytes(reader.array()?) as usize;
        let pending_token = Some(u32::from_le_bytes(reader.array()?)).filter(|&token| token != NO_TOKEN);
        let tokens = reader.numbers(count, u32::from_le_bytes)?;
        let state = Some(Id::from_le_bytes(reader.array()?)).filter(|&id| id != NO_STATE);
        let pages = reader.numbers(count.div_ceil(PAGE_TOKENS), Id::from_le_bytes)?;
        let is_complete = count > 0 && reader.0.is_empty();
        is_complete.then_some(Index { provenance, tokens, pending_token, refs: BlockRefs { pages, state } })
    }
}

/// The bytes that are yet to be decoded.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn numbers<const N: usize, T>(&mut self, count: usize, decode: fn([u8; N]) -> T) -> Option<Vec<T>> {
        let bytes = self.0.split_off(..count.checked_mul(N)?)?;
        Some(bytes.as_chunks().0.iter().copied().map(decode).collect())
    }
}

/// A saved checkpoint with this engine's key, which may or may not be of its weights.
pub struct SavedCheckpoint {
    pub id: Id,
    pub index: Index,
}
