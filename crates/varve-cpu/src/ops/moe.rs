//! The mixture of experts: routing, the experts and their weighted sum.

use varve_device::{Matrix, Moe, Routing};

use super::{Context, choose_best, row};
use crate::kernels::math::{add_scaled, sigmoid, softmax};
use crate::{ExpertJob, ExpertUse};

/// One of the experts that a row uses.
#[derive(Clone, Copy, Default)]
struct Route {
    expert: usize,
    weight: f32,
    /// Its row among the experts' outputs.
    output: usize,
}

pub(crate) fn moe(context: &mut Context, op: &Moe, x: &[f32], y: &mut [f32]) {
    let Context { ref pool, hidden, ref mut runner, ref mut arena, ref mut routing, .. } = *context;
    let rows = x.len() / hidden;
    let experts = op.experts();
    // The shared expert is treated as one more, to which every row is routed last.
    let per_row = op.experts_used + usize::from(op.shared.is_some());
    let [logits, shared_logits, outputs] = arena.take([rows * experts, rows, rows * per_row * hidden]);

    let shared = op.shared.as_ref().map(|shared| (shared.weight.view(), &mut *shared_logits));
    runner.multiplier.project(x, [(op.router.view(), &mut *logits)].into_iter().chain(shared));
    let mut routes = vec![Route::default(); rows * per_row];
    pool.for_each_chunk(&mut routes, per_row, |index, routes| {
        let (routed, shared) = routes.split_at_mut(op.experts_used);
        route(&op.routing, row(logits, index, experts), routed);
        if let [shared] = shared {
            *shared = Route { expert: experts, weight: sigmoid(shared_logits[index]), output: 0 };
        }
    });

    routing.extend(routes.iter().filter(|route| route.expert < experts).map(|route| route.expert as u16));
    let (uses, starts) = group_by_expert(&mut routes, per_row, experts + 1);
    let job = |expert: usize| {
        let [gate, up, down] = match &op.shared {
            Some(shared) if expert == experts => [&shared.gate, &shared.up, &shared.down].map(Matrix::view),
            _ => [&op.gate, &op.up, &op.down].map(|stack| stack.view(expert, stack.bytes(expert))),
        };
        ExpertJob { gate, up, down, glu: op.glu, uses: &uses[starts[expert]..starts[expert + 1]] }
    };
    let jobs: Vec<_> = (0..=experts).filter(|&expert| starts[expert] < starts[expert + 1]).map(job).collect();
    runner.run(&jobs, x, outputs);

    pool.for_each_chunk(y, hidden, |index, y| {
        y.fill(0.0);
        for route in row(&routes, index, per_row) {
            add_scaled(y, route.weight, row(outputs, route.output, hidden));
        }
    });
}

/// Fills `routes` with the best experts, best first.
fn route(routing: &Routing, logits: &[f32], routes: &mut [Route]) {
    let mut best = Vec::new();
    let mut weights: Vec<f32>;
    match routing {
        Routing::Softmax => {
            choose_best(logits, routes.len(), &mut best);
            weights = best.iter().map(|&expert| logits[expert as usize]).collect();
            softmax(&mut weights, 1.0, None);
        }
        Routing::Sigmoid { biases, scale } => {
            let bias = |expert: usize| biases.as_ref().map_or(0.0, |biases| biases[expert]);
            let scores: Vec<f32> =
                logits.iter().enumerate().map(|(expert, &logit)| sigmoid(logit) + bias(expert)).collect();
            choose_best(&scores, routes.len(), &mut best);
            weights = best.iter().map(|&expert| sigmoid(logits[expert as usize])).collect();
            let factor = scale / (weights.iter().sum::<f32>() + 1e-20);
            weights.iter_mut().for_each(|weight| *weight *= factor);
        }
    }
    for ((route, expert), weight) in routes.iter_mut().zip(best).zip(weights) {
        *route = Route { expert: expert as usize, weight, output: 0 };
    }
}

/// Gives each route an output row, such that an expert's are neighbours. Returns the uses in that order,
/// and where each expert's start.
fn group_by_expert(routes: &mut [Route], per_row: usize, experts: usize) -> (Vec<ExpertUse>, Vec<usize>) {
    let mut starts = vec![0; experts + 1];
    for route in routes.iter() {
        starts[route.expert + 1] += 1;
    }
    for expert in 0..experts {
        starts[expert + 1] += starts[expert];
    }
    let mut uses = vec![ExpertUse::default(); routes.len()];
    let mut next = starts.clone();
    for (index, route) in routes.iter_mut().enumerate() {
        route.output = next[route.expert];
        next[route.expert] += 1;
        uses[route.output] = ExpertUse { row: (index / per_row) as u32, out: route.output as u32 };
    }
    (uses, starts)
}
