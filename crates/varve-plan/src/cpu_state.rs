//! What the CPU keeps of its sequences in RAM.

use varve_device::{Op, PAGE_TOKENS, Program};
use varve_gpu::cell_bytes;

use crate::sequences::Room;

/// KV and recurrent state of all layers, with every page and slot in use.
pub fn cpu_state_bytes(program: &Program, room: Room) -> u64 {
    let in_slots = |floats: usize| 4 * (room.sequences * floats) as u64;
    let history = |channels: usize, reach: usize| in_slots(channels * (reach + room.window));
    let of_op = |op: &Op| match op {
        Op::Attention(op) => {
            let block_keys =
                op.indexer.as_ref().map_or(0, |op| 2 * op.head_size * PAGE_TOKENS / op.block_tokens);
            room.pages as u64 * (PAGE_TOKENS * cell_bytes(op) + block_keys) as u64
        }
        Op::DeltaNet(op) => {
            let drafts = (room.window - 1) * (2 * op.head_size + 2);
            in_slots(op.value_heads * (op.head_size * op.head_size + drafts))
                + history(op.qkv.rows, op.conv_taps - 1)
        }
        Op::Ngram(op) => history(program.residual_width(), (op.conv_taps - 1) * op.conv_dilation),
        Op::Mix(_) | Op::Moe(_) | Op::FeedForward(_) => 0,
    };
    let layers = program.with_draft_layer(&(0..program.layers.len()));
    layers.flat_map(|layer| &program.layer(layer).ops).map(of_op).sum()
}
