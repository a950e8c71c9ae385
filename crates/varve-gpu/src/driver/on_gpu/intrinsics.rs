//! Each intrinsic against plain Rust, in every variant that this GPU and NVRTC can run.

use std::array::from_fn;

use half::f16;

use super::*;

const THREADS: usize = 128;
const BLOCKS: usize = 32;

/// The eight input words of each lane of a warp.
type Warp = [[u32; 8]; 32];

/// The GPU's own code, and the variants of older generations as PTX. Only NVRTC 12 knows those before sm_75.
fn rigs() -> Vec<(Target, Rig)> {
    let context = Context::open(0).unwrap();
    let own = context.info().architecture.target();
    let older = [75, 70, 61, 60]
        .map(Capability)
        .into_iter()
        .filter(|&older| Some(older) < own.capability())
        .map(Target::Ptx);
    let load = |target| match Rig::compiled_for(target, context.clone(), include_str!("intrinsics.cu")) {
        Err(error @ Error::NoCompiler { .. }) if target != own && !target.has_mma() => {
            eprintln!("skipped: {error}");
            None
        }
        rig => Some((target, rig.unwrap_or_else(|error| panic!("{error}")))),
    };
    [own].into_iter().chain(older).filter_map(load).collect()
}

/// Runs `kernel` on inputs that `shape(index, random)` makes, and gives `verify` each thread's output.
fn run(kernel: &str, shape: impl Fn(usize, u32) -> u32, verify: impl Fn(Target, &[u32], usize, &[u32])) {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 32) as u32
    };
    let input: Vec<u32> = (0..BLOCKS * THREADS * 8).map(|index| shape(index, random())).collect();
    for (target, rig) in rigs() {
        let from = rig.upload(&input);
        let to = rig.upload(&vec![0; BLOCKS * THREADS * 32]);
        let launch = Launch { shared_bytes: THREADS as u32 * 16, ..blocks(BLOCKS as u32, THREADS as u32) };
        // The simulator runs threads in one order and then in the other.
        for _ in 0..2 {
            rig.launch(kernel, launch, &[from.address(), to.address()]).unwrap();
            for (thread, output) in rig.download(&to).chunks(32).enumerate() {
                verify(target, &input, thread, output);
            }
        }
    }
}

/// As `run`, for results that must equal `expected(the warp's inputs, lane)` bit for bit.
fn check(kernel: &str, shape: impl Fn(usize, u32) -> u32, expected: impl Fn(&Warp, usize) -> Vec<u32>) {
    run(kernel, shape, |target, input, thread, output| {
        let expected = expected(&bytemuck::cast_slice(input)[thread / 32], thread % 32);
        assert_eq!(output[..expected.len()], expected, "{target}, thread {thread}");
    });
}

fn any_word(_: usize, random: u32) -> u32 {
    random
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn halves_convert_with_rounding_and_saturation() {
    let edges =
        [0.0, -0.0, 65504.0, 65519.9, 65520.0, -1e9, f32::INFINITY, f32::NAN, 2.98e-8, 2.99e-8, 6.103e-5];
    let shape = |index: usize, random: u32| match (index % 8, edges.get(index / 8)) {
        (0, _) => random,
        (_, Some(edge)) => edge.to_bits(),
        // Exponents from below the smallest half to above the largest; word 2 is often a tie.
        (1, _) => random & 0x807f_ffff | (100 + (random >> 23) % 46) << 23,
        _ => random & 0x807f_f000 | (100 + (random >> 23) % 46) << 23,
    };
    let widen = |half: u32| f16::from_bits(half as u16).to_f32();
    let narrow = |word: u32| f16::from_f32(f32::from_bits(word).clamp(-65504.0, 65504.0)).to_f32();
    run("halves", shape, |target, input, thread, out| {
        let words = &input[8 * thread..];
        let pairs = [
            (f32::from_bits(out[0]), widen(words[0])),
            (f32::from_bits(out[1]), widen(words[0])),
            (f32::from_bits(out[2]), widen(words[0] >> 16)),
            (widen(out[3]), narrow(words[1])),
            (widen(out[4]), narrow(words[1])),
            (widen(out[4] >> 16), narrow(words[2])),
        ];
        for (index, (got, expected)) in pairs.into_iter().enumerate() {
            let same = got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan();
            assert!(same, "{target}, thread {thread}, result {index}: {got} instead of {expected}");
        }
    });
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn byte_operations_match() {
    check("bytes", any_word, |warp, lane| {
        let [a, b, c, ..] = warp[lane];
        let pair = u64::from(b) << 32 | u64::from(a);
        let x = a.to_le_bytes();
        let y = b.to_le_bytes();
        let permute = |selector: u32| {
            u32::from_le_bytes(from_fn(|i| {
                let nibble = selector as usize >> (4 * i);
                let bytes = pair.to_le_bytes();
                if nibble & 8 == 0 { bytes[nibble & 7] } else { (bytes[nibble & 7] as i8 >> 7) as u8 }
            }))
        };
        let dot = |widen: fn(u8) -> i32| (0..4).map(|i| widen(x[i]) * widen(y[i])).sum::<i32>();
        let shifted = a << (c % 32);
        vec![
            permute(c),
            permute(c & 0x7777),
            c.wrapping_add_signed(dot(|byte| i32::from(byte as i8))),
            (pair << (c % 32) >> 32) as u32,
            (pair >> (c % 32)) as u32,
            a.count_ones(),
            if shifted == 0 { 0 } else { shifted.trailing_zeros() + 1 },
            (a >> (c % 32)).leading_zeros(),
            f32::from_bits(a).round_ties_even() as i32 as u32,
        ]
    });
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn reductions_follow_the_butterfly() {
    let shape = |index, random| if index % 8 == 0 { (random as i32 as f32 / 1e6).to_bits() } else { random };
    check("reductions", shape, |warp, lane| {
        let values = warp.map(|words| f32::from_bits(words[0]));
        let step = |sums: [f32; 32], distance: usize| from_fn(|i| sums[i] + sums[i ^ distance]);
        vec![
            [16, 8, 4, 2, 1].into_iter().fold(values, step)[lane].to_bits(),
            values.into_iter().fold(f32::MIN, f32::max).to_bits(),
            warp.iter().fold(0u32, |sum, words| sum.wrapping_add(words[1])),
            warp.iter().fold(0, |largest, words| largest.max(words[1])),
        ]
    });
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn shuffles_and_votes_match() {
    check("shuffles", any_word, |warp, lane| {
        let value = |lane: usize| warp[lane][0];
        let lanes = |test: &dyn Fn(u32) -> bool| (0..32).map(|i| u32::from(test(value(i))) << i).sum::<u32>();
        let source = warp[lane][1] as usize % 32;
        let odd = lanes(&|word| word % 2 == 1);
        vec![
            value(source),
            value(lane / 8 * 8 + source % 8),
            value(lane ^ 5),
            value(if lane % 16 >= 3 { lane - 3 } else { lane }),
            value(if lane % 16 < 13 { lane + 3 } else { lane }),
            value(lane ^ 1),
            odd,
            if lane < 16 { value(lane ^ 1) } else { odd & 0xffff_0000 },
        ]
    });
}

/// The pairs of words whose products make element `i` of a lane's result, by PTX's fragment layout.
fn operands(warp: &Warp, lane: usize, i: usize, words: usize) -> impl Iterator<Item = (u32, u32)> {
    let row = lane / 4 + i / 2 * 8;
    let column = lane % 4 * 2 + i % 2;
    (0..words)
        .map(move |k| (warp[row % 8 * 4 + k % 4][row / 8 + k / 4 * 2], warp[column * 4 + k % 4][4 + k / 4]))
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn int8_products_match() {
    let dot =
        |(a, b): (u32, u32)| (0..4).map(|i| (a >> (8 * i)) as i8 as i32 * (b >> (8 * i)) as i8 as i32).sum();
    check("int8_products", any_word, |warp, lane| {
        let element = |words, i| (7 + operands(warp, lane, i, words).map::<i32, _>(dot).sum::<i32>()) as u32;
        [8, 4].into_iter().flat_map(|words| (0..4).map(move |i| element(words, i))).collect()
    });
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn half_products_match() {
    // Small multiples of 1/8, whose sums are exact in any order.
    let half = |random: u32| u32::from(f16::from_f32(f32::from(random as i8) / 8.0).to_bits());
    let widen = |half: u32| f16::from_bits(half as u16).to_f32();
    let dot = |(a, b): (u32, u32)| widen(a) * widen(b) + widen(a >> 16) * widen(b >> 16);
    check(
        "half_products",
        |_, random| half(random) | half(random >> 16) << 16,
        |warp, lane| {
            let element = |i: usize| (i + 1) as f32 + operands(warp, lane, i, 8).map(dot).sum::<f32>();
            (0..4).map(|i| element(i).to_bits()).collect()
        },
    );
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn staged_matrices_match() {
    check("shared_memory", any_word, |warp, lane| {
        let column = |row: usize| warp[row][4 + lane / 8] >> (lane / 4 % 2 * 16) & 0xffff;
        let plain = (0..4).map(|m| warp[8 * m + lane / 4][lane % 4]);
        let transposed =
            (0..4).map(|m| column(8 * m + lane % 4 * 2) | column(8 * m + lane % 4 * 2 + 1) << 16);
        plain.chain(transposed).chain(warp[lane][..4].iter().copied()).collect()
    });
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn barriers_do_not_wait_for_threads_that_left() {
    run("barriers", any_word, |target, input, thread, output| {
        let block = thread / THREADS;
        let words = || (0..80).map(|i| input[8 * (block * THREADS + i)]);
        let expected = [words().fold(0, u32::wrapping_add), words().fold(0, u32::max), block as u32 % 2];
        assert_eq!(output[..3], if thread % THREADS < 80 { expected } else { [0; 3] }, "{target}, {thread}");
    });
}
