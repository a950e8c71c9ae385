//! The ops as `varve_device::Program` defines them: in f64, over a whole sequence, with no cache.

use varve_device::{
    Attention, Body, DeltaNet, Gate, Glu, Head, Indexer, Layer, Matrix, Moe, Ngram, PostStep, PreNorm,
    Program, Rope,
};
use varve_quant::MatrixView;

const ONLY_ORACLE: &str = "attention over depth is checked against transformers alone";

/// One vector for each token.
pub type Rows = Vec<Vec<f64>>;

/// Scores closer than this share of the best one may change places through f16 rounding.
const TIE: f64 = 1.0 / 512.0;

/// One sequence on its way through a program.
pub struct Reference<'a> {
    pub program: &'a Program,
    pub positions: &'a [[u32; 3]],
    pub ngram: Rows,
    pub residual: Rows,
    /// The tokens whose choice of experts or blocks hangs on a rounding.
    pub close_calls: Vec<usize>,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn add_scaled(sum: &mut [f64], factor: f64, term: &[f64]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += factor * term);
}

fn part(vector: &[f64], index: usize, size: usize) -> &[f64] {
    &vector[index * size..][..size]
}

fn map(rows: &[Vec<f64>], function: impl Fn(f64) -> f64) -> Rows {
    rows.iter().map(|row| row.iter().map(|&value| function(value)).collect()).collect()
}

/// Quantised weights meet activations that have 255 levels in each group of 32.
fn in_int8(x: &[f64]) -> Vec<f64> {
    let step = |at: usize| part(x, at / 32, 32).iter().fold(0.0, |most, x| x.abs().max(most)) / 127.0;
    (0..x.len()).map(|at| (x[at] / step(at)).round_ties_even() * step(at)).collect()
}

fn product(matrix: &Matrix, x: &[Vec<f64>]) -> Rows {
    view_product(matrix.view(), x)
}

fn view_product(matrix: MatrixView, x: &[Vec<f64>]) -> Rows {
    let mut weights = vec![0.0; matrix.rows * matrix.columns];
    varve_quant::decode(matrix.format, matrix.bytes, &mut weights);
    let weights = widen(&weights);
    let output = |row: usize, x: &[f64]| {
        let bias = matrix.bias.get(row).map_or(0.0, |&bias| bias.into());
        f64::from(matrix.scale) * dot(part(&weights, row, matrix.columns), x) + bias
    };
    let x = x.iter().map(|x| if matrix.format.is_float() { x.clone() } else { in_int8(x) });
    x.map(|x| (0..matrix.rows).map(|row| output(row, &x)).collect()).collect()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

/// `silu` of a causal convolution, with `weights[channel][tap]`.
fn convolve(x: &Rows, weights: &[f32], taps: usize, dilation: usize) -> Rows {
    let sum = |token: usize, channel: usize| -> f64 {
        let term = |tap| {
            let earlier = token.checked_sub((taps - 1 - tap) * dilation)?;
            Some(f64::from(weights[channel * taps + tap]) * x[earlier][channel])
        };
        (0..taps).filter_map(term).sum()
    };
    (0..x.len()).map(|token| (0..x[0].len()).map(|channel| silu(sum(token, channel))).collect()).collect()
}

fn turn(rope: &Rope, position: [u32; 3], mut head: Vec<f64>) -> Vec<f64> {
    for (pair, (frequency, &part)) in rope.frequencies.iter().zip(&rope.parts).enumerate() {
        let (sin, cos) = f64::from(position[usize::from(part)] as f32 * frequency).sin_cos();
        let (a, b) = if rope.adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + rope.parts.len()) };
        let turned = [head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin];
        [head[a], head[b]] = turned.map(|value| value * f64::from(rope.magnitude));
    }
    head
}

fn feed_forward([gate, up, down]: [MatrixView; 3], glu: Glu, x: &Rows) -> Rows {
    let join = |gate: f64, up: f64| match glu {
        Glu::SoftCapped { gate: gate_cap, up: up_cap } => {
            let capped = |value: f64, cap: f32| f64::from(cap) * (value / f64::from(cap)).tanh();
            capped(gate, gate_cap) * sigmoid(gate) * capped(up, up_cap)
        }
        Glu::Silu => silu(gate) * up,
        Glu::Clamped { limit } => {
            let limit = f64::from(limit);
            gate.min(limit) * sigmoid(1.702 * gate.min(limit)) * (up.clamp(-limit, limit) + 1.0)
        }
    };
    let mut inner = view_product(up, x);
    for (inner, gate) in inner.iter_mut().zip(view_product(gate, x)) {
        inner.iter_mut().zip(gate).for_each(|(inner, gate)| *inner = join(gate, *inner));
    }
    view_product(down, &inner)
}

impl Reference<'_> {
    pub fn layer(&mut self, layer: &Layer) {
        if let Some(ngram) = &layer.ngram {
            self.ngram(ngram);
        }
        for block in &layer.blocks {
            let (x, normed) = self.pre_norm(&block.pre_norm);
            let y = match &block.body {
                Body::DeltaNet(net) => self.delta_net(net, &x),
                Body::Attention(attention) => self.attention(attention, &x),
                Body::Moe(moe) => self.moe(moe, &x),
                Body::FeedForward(mlp) => {
                    feed_forward([&mlp.gate, &mlp.up, &mlp.down].map(Matrix::view), Glu::Silu, &x)
                }
            };
            let streams = self.program.streams as f64;
            let weights = match &block.post_step {
                PostStep::Convolve(_) => panic!("{ONLY_ORACLE}"),
                PostStep::Add { scale } => vec![vec![f64::from(*scale)]; x.len()],
                PostStep::Inject(matrix) => map(&product(matrix, &normed), |z| 2.0 * sigmoid(z / streams)),
            };
            for ((residual, weights), y) in self.residual.iter_mut().zip(&weights).zip(y) {
                let streams = residual.chunks_mut(y.len()).zip(weights);
                streams.for_each(|(stream, &weight)| add_scaled(stream, weight, &y));
            }
        }
    }

    pub fn head(&self, head: &Head) -> Rows {
        map(&product(&head.output, &self.pre_norm(&head.norm).0), |logit| logit * f64::from(head.scale))
    }

    fn rms(&self, x: &[f64], weight: &[f32]) -> Vec<f64> {
        let size = (dot(x, x) / x.len() as f64 + f64::from(self.program.epsilon)).sqrt();
        x.iter().zip(weight).map(|(x, &weight)| x / size * f64::from(weight)).collect()
    }

    fn rms_streams(&self, rows: &Rows, weight: &[f32]) -> Rows {
        let hidden = self.program.hidden;
        let normalise = |row: &Vec<f64>| {
            row.chunks(hidden)
                .zip(weight.chunks(hidden))
                .flat_map(|(x, weight)| self.rms(x, weight))
                .collect()
        };
        rows.iter().map(normalise).collect()
    }

    /// The indices of the `count` highest of a token's scores.
    fn best(&mut self, token: usize, scores: &[f64], count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..scores.len()).collect();
        order.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
        if count < order.len()
            && scores[order[count - 1]] - scores[order[count]] < TIE * scores[order[0]].abs()
        {
            self.close_calls.push(token);
        }
        order.truncate(count);
        order
    }

    /// A block's input, and the normed residual from which it comes.
    fn pre_norm(&self, norm: &PreNorm) -> (Rows, Rows) {
        let (hidden, streams) = (self.program.hidden, self.program.streams as f64);
        let hyper = match norm {
            PreNorm::Depth(_) => panic!("{ONLY_ORACLE}"),
            PreNorm::Hyper(hyper) => hyper,
            PreNorm::Rms(weight) => {
                let normed = self.rms_streams(&self.residual, weight);
                return (normed.clone(), normed);
            }
        };
        let normed = self.rms_streams(&self.residual, &hyper.norm);
        let gates = product(&hyper.up, &map(&product(&hyper.down, &normed), |low| silu(low / streams)));
        let blend = |(normed, gates): (&Vec<f64>, Vec<f64>)| {
            let mut x = vec![0.0; hidden];
            (0..normed.len()).for_each(|at| x[at % hidden] += sigmoid(gates[at]) * normed[at] / streams);
            x
        };
        (normed.iter().zip(gates).map(blend).collect(), normed)
    }

    fn ngram(&mut self, op: &Ngram) {
        let hidden = self.program.hidden;
        let keys = self.rms_streams(&product(&op.key, &self.ngram), &op.key_norm);
        let queries = self.rms_streams(&self.residual, &op.query_norm);
        let mut gated = Rows::new();
        for (token, value) in product(&op.value, &self.ngram).iter().enumerate() {
            let streams = keys[token].chunks(hidden).zip(queries[token].chunks(hidden));
            let scores = streams.map(|(key, query)| dot(key, query) / (hidden as f64).sqrt());
            let scores: Vec<f64> = scores.collect();
            let gates = scores.iter().map(|score| sigmoid(score.signum() * score.abs().sqrt()));
            gated.push(gates.flat_map(|gate| value.iter().map(move |value| gate * value)).collect());
            // The root is infinitely steep at zero.
            if scores.iter().any(|score| score.abs() < TIE) {
                self.close_calls.push(token);
            }
        }
        let normed = self.rms_streams(&gated, &op.conv_norm);
        let convolved = convolve(&normed, &op.conv, op.conv_taps, op.conv_dilation);
        for (token, residual) in self.residual.iter_mut().enumerate() {
            add_scaled(residual, 1.0, &gated[token]);
            add_scaled(residual, 1.0, &convolved[token]);
        }
    }

    fn delta_net(&self, op: &DeltaNet, x: &Rows) -> Rows {
        let size = op.head_size;
        let [gates, alphas, betas] = [&op.gate, &op.alpha, &op.beta].map(|matrix| product(matrix, x));
        let gates = map(&gates, if op.gate_activation == Gate::Silu { silu } else { sigmoid });
        let qkv = convolve(&product(&op.qkv, x), &op.conv, op.conv_taps, 1);
        let unit = |x: &[f64]| -> Vec<f64> {
            let length = (dot(x, x) + 1e-6).sqrt();
            x.iter().map(|x| x / length).collect()
        };
        let mut outputs = vec![Vec::new(); x.len()];
        for head in 0..op.value_heads {
            let mut state = vec![vec![0.0; size]; size];
            for (token, qkv) in qkv.iter().enumerate() {
                let query = unit(part(qkv, op.key_head(head), size));
                let key = unit(part(qkv, op.key_heads + op.key_head(head), size));
                let softplus = (alphas[token][head] + f64::from(op.alpha_bias[head])).exp().ln_1p();
                let decay = (f64::from(op.decay[head]) * softplus).exp();
                let mut read = Vec::new();
                for (column, value) in state.iter_mut().zip(part(qkv, 2 * op.key_heads + head, size)) {
                    column.iter_mut().for_each(|state| *state *= decay);
                    let update = sigmoid(betas[token][head]) * (value - dot(column, &key));
                    add_scaled(column, update, &key);
                    read.push(dot(column, &query) / (size as f64).sqrt());
                }
                let gated = self.rms(&read, &op.norm).into_iter().zip(part(&gates[token], head, size));
                outputs[token].extend(gated.map(|(read, gate)| read * gate));
            }
        }
        product(&op.output, &outputs)
    }

    fn attention(&mut self, op: &Attention, x: &Rows) -> Rows {
        let (size, parts) = (op.head_size, 1 + usize::from(op.gated));
        let visible = match &op.indexer {
            Some(indexer) => self.select(indexer, &op.rope, x),
            None => (0..x.len()).map(|token| (op.first_visible(token)..=token).collect()).collect(),
        };
        let [queries, keys, values] = [&op.query, &op.key, &op.value].map(|matrix| product(matrix, x));
        let prepare = |rows: &Rows, index: usize, norm: Option<&[f32]>| -> Rows {
            let heads = rows.iter().map(|row| part(row, index, size));
            let normed = heads.map(|head| norm.map_or(head.to_vec(), |weight| self.rms(head, weight)));
            normed.zip(self.positions).map(|(head, &position)| turn(&op.rope, position, head)).collect()
        };
        let mut outputs = vec![Vec::new(); x.len()];
        for head in 0..op.heads {
            let kv_head = head / (op.heads / op.kv_heads);
            let sink = op.sinks.as_ref().map(|sinks| f64::from(sinks[head]));
            let keys = prepare(&keys, kv_head, op.key_norm.as_deref());
            for (token, query) in prepare(&queries, parts * head, op.query_norm.as_deref()).iter().enumerate()
            {
                let score = |&seen: &usize| dot(query, &keys[seen]) * f64::from(op.score_scale);
                let scores: Vec<f64> = visible[token].iter().map(score).chain(sink).collect();
                let mut output = vec![0.0; size];
                for (&seen, weight) in visible[token].iter().zip(softmax(&scores)) {
                    add_scaled(&mut output, weight, part(&values[seen], kv_head, size));
                }
                if op.gated {
                    let gates = part(&queries[token], 2 * head + 1, size);
                    output.iter_mut().zip(gates).for_each(|(output, &gate)| *output *= sigmoid(gate));
                }
                outputs[token].extend(output);
            }
        }
        product(&op.output, &outputs)
    }

    /// The tokens that each token sees.
    fn select(&mut self, op: &Indexer, rope: &Rope, x: &Rows) -> Vec<Vec<usize>> {
        let (block, raw_keys) = (op.block_tokens, product(&op.key, x));
        let block_key = |(raw_keys, &position): (&[Vec<f64>], _)| {
            let mut mean = vec![0.0; op.head_size];
            raw_keys.iter().for_each(|key| add_scaled(&mut mean, 1.0 / block as f64, key));
            turn(rope, position, self.rms(&mean, &op.key_norm))
        };
        let keys: Rows =
            raw_keys.chunks_exact(block).zip(self.positions.iter().step_by(block)).map(block_key).collect();
        let mut visible = Vec::new();
        for (token, queries) in product(&op.query, x).iter().enumerate() {
            let prepare = |query| turn(rope, self.positions[token], self.rms(query, &op.query_norm));
            let queries: Rows = queries.chunks(op.head_size).map(prepare).collect();
            let complete = (token + 1) / block;
            let score = |key: &Vec<f64>| queries.iter().map(|query| dot(query, key).max(0.0)).sum();
            let scores: Vec<f64> = keys[..complete].iter().map(score).collect();
            let chosen = self.best(token, &scores, op.budget_blocks).into_iter();
            let tokens = chosen.flat_map(|chosen| chosen * block..(chosen + 1) * block);
            visible.push(tokens.chain(complete * block..=token).collect());
        }
        visible
    }

    fn moe(&mut self, op: &Moe, x: &Rows) -> Rows {
        let run = |expert| {
            feed_forward(
                [&op.gate, &op.up, &op.down].map(|part| part.view(expert, part.bytes(expert))),
                op.glu,
                x,
            )
        };
        let outputs: Vec<Rows> = (0..op.experts()).map(run).collect();
        let mut y = vec![vec![0.0; self.program.hidden]; x.len()];
        for (token, scores) in product(&op.router, x).iter().enumerate() {
            let chosen = self.best(token, scores, op.experts_used);
            let weights = softmax(&chosen.iter().map(|&expert| scores[expert]).collect::<Vec<_>>());
            for (expert, weight) in chosen.into_iter().zip(weights) {
                add_scaled(&mut y[token], weight, &outputs[expert][token]);
            }
        }
        if let Some(shared) = &op.shared {
            let outputs = feed_forward([&shared.gate, &shared.up, &shared.down].map(Matrix::view), op.glu, x);
            for (token, weight) in product(&shared.weight, x).iter().enumerate() {
                add_scaled(&mut y[token], sigmoid(weight[0]), &outputs[token]);
            }
        }
        y
    }
}
