//! Which experts RAM holds when it cannot hold them all.

use std::collections::HashMap;
use std::ops::Range;

use varve_device::{ExpertLayout, ExpertSetId, Program, slot_order};

use crate::Ranking;

/// What RAM holds of a stage's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holding {
    /// The first experts in [`slot_order`], which are left to the GPU.
    pub gpu_only: usize,
    /// The most bytes of the others, hottest first.
    pub bytes: u64,
}

impl Holding {
    /// The experts that are not left to the GPU, hottest first.
    pub(crate) fn candidates(
        self,
        program: &Program,
        ranking: &Ranking,
        layers: &Range<usize>,
    ) -> Vec<(ExpertSetId, usize)> {
        let sets = program.expert_sets(layers).into_iter();
        let ranked: HashMap<_, _> = sets.map(|set| (set, ranking.hottest_first(program, set))).collect();
        let others = slot_order(program, layers).into_iter().skip(self.gpu_only);
        let mut experts: Vec<_> = others.map(|(set, rank)| (set, ranked[&set][rank])).collect();
        let heat = ranking.heat();
        experts.sort_by(|&a, &b| heat(b).total_cmp(&heat(a)));
        experts
    }

    /// Deals the stages' bytes out anew, to the hottest experts of the whole model. Stages share equally hot ones
    /// in proportion to their candidates.
    pub fn share(stages: &mut [(Range<usize>, Holding)], program: &Program, ranking: &Ranking) {
        let (heat, mut left, mut all) = (ranking.heat(), 0, Vec::new());
        for (stage, (layers, holding)) in stages.iter_mut().enumerate() {
            left += std::mem::take(&mut holding.bytes);
            let experts = holding.candidates(program, ranking, layers);
            for (place, &(set, expert)) in experts.iter().enumerate() {
                let bytes = ExpertLayout::of(program.expert_set(set)).bytes as u64;
                all.push((heat((set, expert)), place as f32 / experts.len() as f32, stage, bytes));
            }
        }
        all.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.total_cmp(&b.1)));
        for (.., stage, bytes) in all {
            if let Some(rest) = left.checked_sub(bytes) {
                left = rest;
                stages[stage].1.bytes += bytes;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use varve_model::testing::Blueprint;

    use super::*;

    #[test]
    fn the_budget_goes_to_the_stage_whose_experts_are_hotter() {
        let gate_up_formats = vec![varve_quant::Format::Q8_0];
        let program =
            Blueprint { layers: 3, experts: 8, gate_up_formats, ..Blueprint::granitemoe() }.model().program;
        let bytes = ExpertLayout::of(program.layers[0].moe().unwrap()).bytes as u64;
        let shares = |ranking: &Ranking| {
            let mut stages = [(0..1, 2, 1), (1..3, 4, 5)]
                .map(|(layers, gpu_only, experts)| (layers, Holding { gpu_only, bytes: experts * bytes }));
            Holding::share(&mut stages, &program, ranking);
            stages.map(|(_, holding)| holding.bytes / bytes)
        };
        let mut ranking = Ranking::new(&program);
        assert_eq!(shares(&ranking), [2, 4]);
        // Two of these seven lie on the GPU.
        ranking.count(0, &[0, 1, 2, 3, 4, 5, 7]);
        assert_eq!(shares(&ranking), [5, 1]);
    }

    #[test]
    fn a_draft_heads_experts_come_before_the_models_cold_ones() {
        let program = Blueprint { experts: 8, draft_head: true, ..Blueprint::qwen4exp() }.model().program;
        let (head, mut ranking) = (program.layers.len(), Ranking::new(&program));
        for layer in 0..head {
            ranking.count(layer, &[0, 1, 2, 3, 4, 5, 6, 7, 5, 5, 5]);
        }
        let order = Holding { gpu_only: 0, bytes: 0 }.candidates(&program, &ranking, &(0..head));
        assert!(order[..head].iter().all(|&(_, expert)| expert == 5));
        assert_eq!(order[head..][..8], Vec::from_iter((0..8).map(|expert| (ExpertSetId(head), expert))));
    }
}
