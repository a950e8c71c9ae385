//! Every instruction set against the specification. A failure lists all cases that differ.
//!
//! As unit tests these would compile the kernels a second time, which takes minutes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use varve_cpu::{ExpertJob, ExpertRunner, ExpertUse, Isa, Multiplier, Pool};
use varve_quant::exact::Glu;
use varve_quant::{Format, MatrixView, exact, random_blocks, random_values};

/// Counts each thread's allocations.
struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Equal bits, but for the payload of a NaN.
fn is_same(got: &[f32], expected: &[f32]) -> bool {
    got.len() == expected.len()
        && got.iter().zip(expected).all(|(a, b)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan())
}

/// Runs `matrix · x` on every instruction set, and names those that differ from the specification.
fn failures(pool: &Arc<Pool>, case: &str, matrix: MatrixView, x: &[f32]) -> Vec<String> {
    let expected: Vec<f32> = x.chunks(matrix.columns).flat_map(|x| exact::multiply(matrix, x)).collect();
    let differs = |&isa: &Isa| {
        let mut got = vec![f32::MAX; expected.len()];
        Multiplier::new(pool.clone(), isa).project(x, [(matrix, &mut got[..])]);
        !is_same(&got, &expected)
    };
    let MatrixView { format, rows, columns, .. } = matrix;
    let name = |isa| format!("{isa}, {format}, {rows} x {columns} by {} rows, {case}", x.len() / columns);
    Isa::supported().into_iter().filter(differs).map(name).collect()
}

fn assert_none(failures: &[String]) {
    assert!(failures.is_empty(), "{} cases differ:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn products_equal_the_specification() {
    let pool = Arc::new(Pool::new(3).unwrap());
    let mut failed = Vec::new();
    for format in Format::ALL {
        // The largest shape has enough indices to reach every entry of every codebook. The last three make bands of
        // several panels, and packed floats; each leaves some rows over.
        for (rows, values, inputs) in [
            (1, 16, 1),
            (16, 256, 1),
            (37, 77, 2),
            (21, 512, 7),
            (19, 96, 70),
            (96, 2560, 1),
            (500, 256, 1),
            (500, 256, 3),
            (70, 96, 13),
        ] {
            let columns = usize::next_multiple_of(values, format.block_values());
            // A leading byte takes away any alignment.
            let bytes = [vec![0], random_blocks(format, rows * columns, rows as u64, 0.1)].concat();
            let matrix = MatrixView::new(format, rows, columns, &bytes[1..]);
            failed.extend(failures(&pool, "random", matrix, &random_values(inputs * columns, 1, 2.0)));
        }
    }
    assert_none(&failed);
}

#[test]
fn extreme_weights_and_activations_equal_the_specification() {
    let pool = Arc::new(Pool::new(1).unwrap());
    let mut failed = Vec::new();
    let columns = 256;
    // The largest products, subnormal and vanishing scales, ties, and values that are not finite.
    let mut x: Vec<f32> =
        [1.0, -1.0, 0.0, 1e-36, 1e-41, 1e36].iter().flat_map(|&value| [value; 256]).collect();
    x.extend((0..columns).map(|i| if i % 32 == 0 { 127.0 } else { (i / 2) as f32 - 63.5 }));
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        x.extend((0..columns).map(|i| if i == 45 { bad } else { 1.0 }));
    }
    for format in Format::ALL {
        // Rows of one repeated byte hold the largest codes and every kind of scale; random bytes mix them.
        let row_bytes = format.row_bytes(columns).unwrap();
        let mut bytes: Vec<u8> = (0..=255).flat_map(|byte| vec![byte; row_bytes]).collect();
        bytes.extend(random_values(32 * row_bytes, 2, 1e5).iter().map(|&value| value as i32 as u8));
        failed.extend(failures(&pool, "extreme", MatrixView::new(format, 288, columns, &bytes), &x));
    }
    assert_none(&failed);
}

#[test]
fn experts_of_mixed_formats_equal_the_specification() {
    let hidden = 256;
    let mut failed = Vec::new();
    let x = random_values(80 * hidden, 3, 1.0);
    let formats = [
        ([Format::Iq2S, Format::Iq2S, Format::Q2_0], 64, 1),
        ([Format::Iq1M, Format::Q4K, Format::Q5_1], 96, 1),
        ([Format::Bf16, Format::Q8_0, Format::F16], 20, 5),
        ([Format::Q8_0, Format::Q8_0, Format::Iq4Nl], 32, 0),
        ([Format::Nvfp4, Format::F16, Format::Nvfp4], 192, 2),
        ([Format::Iq3S, Format::F32, Format::Q6K], 256, 67),
    ];
    let mut outputs = (1..77).rev();
    let experts = formats.map(|(formats, width, uses)| {
        let bytes = formats.map(|format| random_blocks(format, hidden * width, format.id().into(), 0.1));
        let uses: Vec<_> =
            (0..uses).zip(&mut outputs).map(|(row, out)| ExpertUse { row: row * 7 % 80, out }).collect();
        (formats, width, bytes, uses)
    });
    let bias = random_values(hidden, 4, 1.0);
    let jobs = experts.each_ref().map(|(formats, width, bytes, uses)| {
        // The experts with several uses have all that a variation can add.
        let is_varied = uses.len() > 1;
        let view = |part: usize, rows, columns| {
            let plain = MatrixView::new(formats[part], rows, columns, &bytes[part]);
            if is_varied {
                MatrixView { scale: 0.7 + part as f32, bias: &bias[..rows], ..plain }
            } else {
                plain
            }
        };
        ExpertJob {
            gate: view(0, *width, hidden),
            up: view(1, *width, hidden),
            down: view(2, hidden, *width),
            glu: if is_varied { Glu::Clamped { limit: 1.5 } } else { Glu::Silu },
            uses,
        }
    });
    let mut expected = vec![9.0; 78 * hidden];
    for (job, used) in jobs.iter().flat_map(|job| job.uses.iter().map(move |used| (job, used))) {
        let y =
            exact::expert([job.gate, job.up, job.down], job.glu, &x[used.row as usize * hidden..][..hidden]);
        expected[used.out as usize * hidden..][..hidden].copy_from_slice(&y);
    }

    for (isa, threads) in Isa::supported().into_iter().flat_map(|isa| [(isa, 1), (isa, 5)]) {
        let mut runner = ExpertRunner::with_isa(Arc::new(Pool::new(threads).unwrap()), isa);
        // Other values at the same address come first, of which nothing may be remembered.
        let mut inputs = vec![1.0; x.len()];
        let mut got = vec![9.0; expected.len()];
        runner.run(&jobs[..1], &inputs, &mut got);
        inputs.copy_from_slice(&x);
        runner.run(&jobs, &inputs, &mut got);
        if !is_same(&got, &expected) {
            failed.push(format!("{isa} on {threads} threads"));
        }
        // With more threads, any of them may yet meet its largest task.
        if threads == 1 {
            let before = ALLOCATIONS.get();
            runner.run(&jobs, &inputs, &mut got);
            assert_eq!(ALLOCATIONS.get(), before, "a warm runner allocates");
        }
    }
    assert_none(&failed);
}

#[test]
#[should_panic(expected = "two uses write output row 0")]
fn an_output_row_cannot_be_written_twice() {
    let matrix = MatrixView::new(Format::F32, 1, 1, &[0; 4]);
    let job = ExpertJob {
        gate: matrix,
        up: matrix,
        down: matrix,
        glu: Glu::Silu,
        uses: &[ExpertUse::default(); 2],
    };
    ExpertRunner::new(Arc::new(Pool::new(1).unwrap())).run(&[job], &[0.0], &mut [0.0; 2]);
}
