//! Which experts decode rows have used lately. Prefill is left out, since it uses nearly all of them.

use varve_device::{Layer, Moe, Phase, Step};

/// Decode rows after which a use counts half.
const HALF_LIFE: usize = 256;

pub struct Heat {
    /// `[layer][expert]`.
    pub layers: Vec<Vec<f32>>,
    rows_since_halving: usize,
}

impl Heat {
    pub fn new(layers: &[Layer]) -> Self {
        let layers = layers.iter().map(|layer| vec![0.0; layer.moe().map_or(0, Moe::experts)]).collect();
        Heat { layers, rows_since_halving: 0 }
    }

    /// `routing` holds each layer's experts row by row, and decode rows come first.
    pub fn record(&mut self, step: &Step, routing: &[Vec<u16>]) {
        let rows: usize = step.runs.iter().filter(|run| run.phase == Phase::Decode).map(|run| run.rows).sum();
        if rows == 0 {
            return;
        }
        for (heat, experts) in self.layers.iter_mut().zip(routing) {
            let decoded = &experts[..experts.len() / step.rows() * rows];
            decoded.iter().for_each(|&expert| heat[usize::from(expert)] += 1.0);
        }
        self.rows_since_halving += rows;
        if self.rows_since_halving >= HALF_LIFE {
            self.rows_since_halving -= HALF_LIFE;
            // What has faded is dropped before it becomes a slow subnormal.
            for heat in self.layers.iter_mut().flatten() {
                *heat = if *heat < 0.1 { 0.0 } else { *heat / 2.0 };
            }
        }
    }
}
