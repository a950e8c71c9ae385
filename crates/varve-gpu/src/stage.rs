//! What a stage is, apart from its GPU: its program, the layout of its memory, and the sizes that follow.

use std::sync::Arc;

use varve_device::mailbox::MailboxLayout;
use varve_device::{KvReads, MAX_DECODE_ROWS, Moe, PAGE_TOKENS, Phase, Program, StageSpec};

use crate::args::Address;
use crate::lower::{Lowering, Tables, cell_bytes};
use crate::memory::{Bump, Resident};
use crate::placement::{CPU_USES, SHORT_PREFILL_ROWS};

/// The input of every lowering.
#[derive(Clone, Debug)]
pub struct Stage {
    /// Shared, because resident weights are known by their address in it.
    pub program: Arc<Program>,
    pub spec: StageSpec,
    pub resident: Resident,
    pub tables: Tables,
}

impl Stage {
    pub fn new(program: &Arc<Program>, spec: &StageSpec) -> Self {
        Stage {
            program: Arc::clone(program),
            spec: spec.clone(),
            resident: Resident::new(),
            tables: Tables::default(),
        }
    }

    /// Starts lowering `rows` rows, with scratch from `work` on.
    pub fn lowering(&mut self, phase: Phase, rows: usize, work: Address) -> Lowering<'_> {
        Lowering::new(
            (&self.program, &self.spec, &mut self.resident, &self.tables),
            phase,
            rows,
            Bump::new(work),
        )
    }

    pub fn has_head(&self) -> bool {
        self.spec.layers.end == self.program.layers.len()
    }

    pub fn input_width(&self) -> usize {
        if self.spec.layers.start == 0 { self.program.hidden } else { self.program.residual_width() }
    }

    /// Values of a row's n-gram input; 0 if none of the stage's layers reads it.
    pub fn ngram_width(&self) -> usize {
        let mut ops = self.program.layers[self.spec.layers.clone()].iter().flat_map(|layer| &layer.ops);
        ops.find_map(
            |op| if let varve_device::Op::Ngram(ngram) = op { Some(ngram.key.columns) } else { None },
        )
        .unwrap_or(0)
    }

    /// The most decode rows in a step.
    pub fn decode_rows(&self) -> usize {
        (self.spec.sequences * self.spec.window).min(MAX_DECODE_ROWS)
    }

    /// Entries of one sequence's page table.
    pub fn sequence_pages(&self) -> usize {
        self.spec.max_context.div_ceil(PAGE_TOKENS)
    }

    /// The pinned RAM of streamed KV, once every page is in use.
    pub fn host_kv_bytes(&self) -> usize {
        self.spec.pages * self.resident.host_page_bytes(Address::MAX)
    }

    /// What a prompt's chunk reads of a sequence of `tokens` tokens in the streamed layers: all of it, from RAM.
    pub fn gathered(&self, tokens: usize) -> KvReads {
        let mut reads = KvReads::default();
        let cells =
            if self.tables.resident_cells.is_some() { tokens.next_multiple_of(PAGE_TOKENS) } else { 0 };
        for attention in
            self.program.layers[self.spec.layers.clone()].iter().filter_map(|layer| layer.attention())
        {
            if let Some(indexer) = &attention.indexer {
                reads.block_reads += (cells / indexer.block_tokens) as u64;
                reads.ram_bytes += (cells * cell_bytes(attention)) as u64;
            }
        }
        reads
    }

    /// The stage's layers that have experts, the draft head's included.
    pub fn moes(&self) -> impl Iterator<Item = (usize, &Moe)> {
        let layers = self.program.with_draft_layer(&self.spec.layers);
        layers.filter_map(|layer| Some((layer, self.program.layer(layer).moe()?)))
    }

    /// The most experts that a row uses in one layer.
    pub fn experts_used(&self) -> usize {
        self.moes().map(|(_, moe)| moe.experts_used).max().unwrap_or(0)
    }

    /// The mailbox serves decode rows and short prompts.
    pub fn mailbox_layout(&self) -> MailboxLayout {
        let prefill_rows = self.spec.prefill_rows.min(SHORT_PREFILL_ROWS);
        let misses =
            (prefill_rows * self.experts_used()).min(CPU_USES).max(self.decode_rows() * self.experts_used());
        MailboxLayout::new(self.program.hidden, prefill_rows.max(self.decode_rows()), misses)
    }
}
