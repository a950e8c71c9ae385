//! Memory, launches, events, graphs and the compiler.

use std::sync::atomic::{AtomicU32, Ordering};

use super::*;

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn gpus_come_in_bus_order_and_have_bounded_memory() {
    let gpus = gpus().unwrap();
    assert!(gpus.is_sorted_by_key(|gpu| gpu.pci_address));
    assert!(matches!(Context::open(gpus.len()), Err(Error::NoSuchGpu { .. })));
    let context = Context::open(0).unwrap();
    assert_eq!(context.info(), &gpus[0]);
    let (free, total) = context.memory().unwrap();
    assert!(0 < free && free <= total);
    // Windows grants more than the VRAM, as far as there is RAM.
    let error = Buffer::new(&context, 1 << 44).unwrap_err();
    assert!(error.is_out_of_memory() && error.to_string().contains("cuMemAlloc"), "{error}");
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn bytes_travel_through_every_kind_of_memory() {
    let rig = Rig::new(STREAMS_CU);
    let mut own: Vec<u32> = (0..64).collect();
    // SAFETY: `own` outlives the registration, and the GPU only reads it.
    let registered = unsafe { Registration::new(&rig.context, own.as_mut_ptr().cast(), 256) }.unwrap();
    let pinned = HostBuffer::new(&rig.context, 256).unwrap();
    let first = rig.upload(&[9; 64]);
    let second = rig.upload(&[9; 64]);
    // SAFETY: `pinned` has 256 bytes and outlives the copy.
    unsafe { rig.stream.copy_to_device(first.address(), pinned.as_ptr(), 256) }.unwrap();
    assert_eq!(rig.download(&first), [0; 64]);

    rig.launch("affine", blocks(1, 64), &affine(registered.address(), pinned.address(), 2, 1)).unwrap();
    rig.stream.copy(first.address(), pinned.address(), 256).unwrap();
    rig.stream.copy(second.address(), first.address(), 256).unwrap();
    rig.stream.fill(second.address() + 4, 7, 2).unwrap();
    let expected: Vec<u32> = (0..64).map(|i| if i == 1 || i == 2 { 7 } else { 2 * i + 1 }).collect();
    assert_eq!(rig.download(&second), expected);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn launches_cover_their_grid_and_are_checked() {
    let rig = Rig::new(STREAMS_CU);
    let words = rig.upload(&Vec::from_iter(0..24 * 40));
    let args = affine(words.address(), words.address(), 3, 1);
    let launch = Launch { grid: [2, 3, 4], threads: 40, shared_bytes: 0, overlap: true };
    rig.launch("affine", launch, &args).unwrap();
    rig.launch("affine", launch, &args).unwrap();
    assert_eq!(rig.download(&words), Vec::from_iter((0..24 * 40).map(|i| 9 * i + 4)));

    let shared_bytes = rig.context.info().max_shared_bytes;
    let last_word = affine(0, words.address(), shared_bytes / 4 - 1, 77);
    rig.launch("through_shared", Launch { shared_bytes, ..blocks(1, 64) }, &last_word).unwrap();
    assert_eq!(rig.download(&words)[0], 77);

    for refused in
        [blocks(0, 32), blocks(1, 512), Launch { shared_bytes: shared_bytes + 16, ..blocks(1, 32) }]
    {
        let error = rig.launch("affine", refused, &args).unwrap_err().to_string();
        assert!(error.contains("cuLaunchKernelEx(affine)"), "{error}");
    }
    assert!(rig.module.function("absent").unwrap_err().to_string().contains("(absent)"));
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn a_graph_with_a_branch_replays_after_its_module_is_dropped() {
    let rig = Rig::new(STREAMS_CU);
    let side = Stream::new(&rig.context).unwrap();
    let event = Event::new(&rig.context).unwrap();
    let words = rig.upload(&[1; 64]);
    let kernel = rig.module.function("affine").unwrap();
    let step = |stream: &Stream, first: u64, count, factor, offset| {
        let at = words.address() + 4 * first;
        let launch = Launch { overlap: true, ..blocks(1, count) };
        stream.launch(&kernel, launch, bytemuck::cast_slice(&affine(at, at, factor, offset)))
    };
    let graph = rig.stream.capture(|| {
        step(&rig.stream, 0, 64, 1, 1)?;
        rig.stream.record(&event)?;
        side.wait(&event)?;
        step(&side, 0, 32, 2, 0)?;
        step(&rig.stream, 32, 32, 3, 0)?;
        side.record(&event)?;
        rig.stream.wait(&event)?;
        step(&rig.stream, 0, 64, 1, 5)
    });
    let graph = graph.unwrap();
    assert_eq!(rig.download(&words), [1; 64]);
    let Rig { stream, module, .. } = rig;
    drop((module, kernel));
    graph.launch(&stream).unwrap();
    graph.launch(&stream).unwrap();
    let mut result = [[0u32; 32]; 2];
    stream.download(words.address(), bytemuck::cast_slice_mut(&mut result)).unwrap();
    assert_eq!(result, [[25; 32], [41; 32]]);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn a_bad_capture_is_an_error_and_leaves_the_stream_usable() {
    let rig = Rig::new(STREAMS_CU);
    let side = Stream::new(&rig.context).unwrap();
    let event = Event::new(&rig.context).unwrap();
    let words = rig.upload(&[1]);
    let unjoined = rig.stream.capture(|| {
        rig.stream.record(&event)?;
        side.wait(&event)?;
        side.fill(words.address(), 2, 1)
    });
    assert!(unjoined.unwrap_err().to_string().contains("UNJOINED"));
    let waiting = rig.stream.capture(|| rig.stream.synchronize());
    assert!(waiting.unwrap_err().to_string().contains("cuStreamSynchronize"));
    assert_eq!(rig.download(&words), [1]);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn a_kernel_waits_for_the_host_and_holds_other_streams_back() {
    let rig = Rig::new(STREAMS_CU);
    let mailbox = HostBuffer::new(&rig.context, 8).unwrap();
    // SAFETY: the buffer is aligned, has two words, and the GPU accesses them atomically.
    let [answer, question] = unsafe { &*mailbox.as_ptr().cast::<[AtomicU32; 2]>() };
    let args = |patience_ms| affine(mailbox.address(), mailbox.address() + 4, patience_ms, 100);
    let start = Event::timed(&rig.context).unwrap();
    let end = Event::timed(&rig.context).unwrap();
    rig.stream.record(&start).unwrap();
    rig.launch("ask_host", blocks(1, 32), &args(3)).unwrap();
    rig.stream.record(&end).unwrap();
    assert!(end.elapsed_ms(&start).unwrap() > 2.0, "an unanswered wait lasts until its deadline");
    assert_eq!(question.load(Ordering::Acquire), 100);

    // The last GPU is the first one again when there is only one.
    let other = Stream::new(&Context::open(gpus().unwrap().len() - 1).unwrap()).unwrap();
    let result = Buffer::new(other.context(), 4).unwrap();
    rig.launch("ask_host", blocks(1, 32), &args(60_000)).unwrap();
    rig.stream.record(&end).unwrap();
    other.wait(&end).unwrap();
    other.copy(result.address(), mailbox.address() + 4, 4).unwrap();
    while !rig.stream.is_done().unwrap() && question.load(Ordering::Acquire) != 1 {
        std::thread::yield_now();
    }
    assert!(!end.is_done().unwrap() && !other.is_done().unwrap());
    answer.store(23, Ordering::Release);
    other.synchronize().unwrap();
    assert!(end.is_done().unwrap() && other.is_done().unwrap());
    assert_eq!(rig.download(&result), [123]);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn the_compiler_caches_by_content_and_reports_its_log() {
    let folder = tempfile::tempdir().unwrap();
    let rig = Rig::new(STREAMS_CU);
    let compilers = CompilerChain::new(rig.context.info().architecture.target(), Some(folder.path()));
    let compiler = compilers.try_each(|compiler| Ok(compiler.clone())).unwrap();
    let text =
        "#include \"intrinsics.cuh\"\nstruct A { u32* out; };\nKERNEL(put, 1, 1, A) { *args.out = VALUE; }";
    let compile = |values: &[&str]| {
        let with = |value: &&str| source(&text.replace("VALUE", value));
        let mut compiled = 0;
        let sources: Vec<Source> = values.iter().map(with).collect();
        compiler
            .compile_all(&sources, &headers(), |done, _| compiled = done)
            .map(|binaries| (binaries, compiled))
    };
    assert_eq!(compile(&["1", "2"]).unwrap().1, 2);
    let entry = std::fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let stale = folder.path().join("0".repeat(64));
    std::fs::copy(entry, &stale).unwrap();
    // A hole, which takes no room.
    std::fs::File::options()
        .write(true)
        .open(&stale)
        .unwrap()
        .set_len(crate::driver::binary_cache::MAX_BYTES)
        .unwrap();
    let (binaries, compiled) = compile(&["2", "1 + 2", "1"]).unwrap();
    assert_eq!((compiled, stale.exists()), (1, false));
    let word = rig.upload(&[0]);
    for (binary, expected) in binaries.iter().zip([2, 3, 1]) {
        let kernel = Module::load(&rig.context, binary).unwrap().function("put").unwrap();
        rig.stream.launch(&kernel, blocks(1, 1), &word.address().to_ne_bytes()).unwrap();
        assert_eq!(rig.download(&word), [expected]);
    }
    let error = compile(&["1", "no_such_name"]).unwrap_err().to_string();
    assert!(error.contains("test.cu") && error.contains("no_such_name"), "{error}");
    assert!(Module::load(&rig.context, b"not a binary").is_err());
}
