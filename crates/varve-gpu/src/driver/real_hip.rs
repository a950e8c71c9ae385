//! Holds what this crate assumes of HIP against HIP itself. `tools/check-hip` runs these.
//!
//! The headers come as bindgen's translation of each release from 6.2 on, which the crate cubecl-hip-sys publishes.

use std::collections::HashMap;
use std::mem::offset_of;
use std::{env, fs};

use cudarc::driver::sys::{self, CUresult::*};

use super::api::{SIGNATURES, api};
use super::error::check;
use super::hip::{COPY_KINDS, DeviceProperties, HOST_MALLOC_COHERENT};
use super::{Vendor, driver_version, gpus_of};

/// The declarations of one release, without comments, module paths and white space.
struct Headers(String);

impl Headers {
    fn all() -> Vec<Headers> {
        let folder =
            env::var_os("VARVE_TEST_HIP_HEADERS").expect("VARVE_TEST_HIP_HEADERS names the bindings' folder");
        let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
        let read = |path| {
            let text = fs::read_to_string(path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("#["));
            Headers(squeeze(&code.collect::<String>().replace("::std::os::raw::", "")))
        };
        let all: Vec<_> = files.filter(|path| !path.ends_with("mod.rs")).map(read).collect();
        assert!(all.len() > 1);
        all
    }

    fn between(&self, start: &str, end: char) -> &str {
        let (_, rest) = self.0.split_once(&squeeze(start)).unwrap_or_else(|| panic!("HIP has no `{start}`"));
        rest.split(end).next().unwrap()
    }

    /// The types of a function's parameters.
    fn parameters(&self, function: &str) -> Vec<&str> {
        let list = self.between(&format!("pub fn {function}("), ')');
        list.split_terminator(',').map(|parameter| parameter.split_once(':').unwrap().1).collect()
    }

    fn constant(&self, name: &str) -> u32 {
        self.between(&format!("pub const {name}:"), ';').split_once('=').unwrap().1.parse().unwrap()
    }

    /// The offsets of the fields of `hipDeviceProp_tR0600` by C's rules, and its size.
    fn property_offsets(&self) -> (HashMap<&str, usize>, usize) {
        let mut offsets = HashMap::new();
        let mut end: usize = 0;
        for field in self.between("pub struct hipDeviceProp_tR0600 {", '}').split_terminator(',') {
            let (name, kind) = field.strip_prefix("pub").unwrap().split_once(':').unwrap();
            let array = kind.strip_prefix('[').and_then(|kind| kind.strip_suffix("usize]")?.split_once(';'));
            let (element, count) =
                array.map_or((kind, 1), |(element, count)| (element, count.parse().unwrap()));
            let (alignment, bytes) = match element {
                "c_char" => (1, 1),
                "hipUUID" => (1, 16),
                "c_int" | "c_uint" | "hipDeviceArch_t" => (4, 4),
                "usize" | "*mutc_uint" => (8, 8),
                other => panic!("{name} has the type {other}"),
            };
            offsets.insert(name, end.next_multiple_of(alignment));
            end = offsets[name] + count * bytes;
        }
        (offsets, end.next_multiple_of(8))
    }
}

fn squeeze(text: &str) -> String {
    text.split_whitespace().collect()
}

/// Spells the types of both vendors alike where they are passed alike. Whether a pointer is `const` does not matter.
fn plain(kind: &str) -> String {
    let synonyms = [
        ("*const", "*mut"),
        ("CUstreamCaptureMode", "hipStreamCaptureMode"),
        ("CUdeviceptr", "*mutc_void"),
        ("hipDeviceptr_t", "*mutc_void"),
        ("CUstream", "hipStream_t"),
        ("CUevent", "hipEvent_t"),
        ("CUmodule", "hipModule_t"),
        ("CUfunction", "hipFunction_t"),
        ("CUgraphExec", "hipGraphExec_t"),
        ("CUgraph", "hipGraph_t"),
        ("DeviceProperties", "hipDeviceProp_tR0600"),
        ("Status", "hipError_t"),
        ("hipMemcpyKind", "c_uint"),
        ("c_ulonglong", "u64"),
    ];
    synonyms.iter().fold(squeeze(kind), |kind, (name, synonym)| kind.replace(name, synonym))
}

fn hip_functions() -> impl Iterator<Item = (&'static str, &'static [&'static str])> {
    let twins = SIGNATURES.iter().map(|&(names, parameters)| (names[names.len() - 1], parameters));
    twins.filter(|(name, _)| name.starts_with("hip"))
}

#[test]
#[ignore = "needs HIP's headers, which tools/check-hip installs"]
fn every_function_has_the_parameters_of_the_headers() {
    // rtc.rs declares these where it calls them.
    let strings = "*const *const c_char";
    let of_compiler: [(&str, &[&str]); 7] = [
        (
            "hiprtcCreateProgram",
            &["*mut hiprtcProgram", "*const c_char", "*const c_char", "c_int", strings, strings],
        ),
        ("hiprtcCompileProgram", &["hiprtcProgram", "c_int", strings]),
        ("hiprtcDestroyProgram", &["*mut hiprtcProgram"]),
        ("hiprtcGetCodeSize", &["hiprtcProgram", "*mut usize"]),
        ("hiprtcGetCode", &["hiprtcProgram", "*mut c_char"]),
        ("hiprtcGetProgramLogSize", &["hiprtcProgram", "*mut usize"]),
        ("hiprtcGetProgramLog", &["hiprtcProgram", "*mut c_char"]),
    ];
    let functions: Vec<(&str, &[&str])> = hip_functions().collect();
    for headers in Headers::all() {
        for (name, parameters) in functions.iter().chain(&of_compiler) {
            let declared: Vec<_> = parameters.iter().copied().map(plain).collect();
            assert_eq!(
                declared,
                headers.parameters(name).into_iter().map(plain).collect::<Vec<_>>(),
                "{name}"
            );
        }
    }
}

#[test]
#[ignore = "needs HIP's headers, which tools/check-hip installs"]
fn every_constant_has_the_value_of_the_headers() {
    let constants = [
        ("hipHostMallocPortable", sys::CU_MEMHOSTALLOC_PORTABLE),
        ("hipHostMallocMapped", sys::CU_MEMHOSTALLOC_DEVICEMAP),
        ("hipHostMallocCoherent", HOST_MALLOC_COHERENT),
        ("hipHostRegisterPortable", sys::CU_MEMHOSTREGISTER_PORTABLE),
        ("hipHostRegisterMapped", sys::CU_MEMHOSTREGISTER_DEVICEMAP),
        ("hipStreamNonBlocking", sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32),
        ("hipEventDefault", sys::CUevent_flags::CU_EVENT_DEFAULT as u32),
        ("hipEventBlockingSync", sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32),
        ("hipEventDisableTiming", sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32),
        (
            "hipStreamCaptureMode_hipStreamCaptureModeThreadLocal",
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as u32,
        ),
        ("hipMemcpyKind_hipMemcpyHostToHost", COPY_KINDS[0][0]),
        ("hipMemcpyKind_hipMemcpyHostToDevice", COPY_KINDS[0][1]),
        ("hipMemcpyKind_hipMemcpyDeviceToHost", COPY_KINDS[1][0]),
        ("hipMemcpyKind_hipMemcpyDeviceToDevice", COPY_KINDS[1][1]),
        ("hipError_t_hipSuccess", CUDA_SUCCESS as u32),
        ("hipError_t_hipErrorOutOfMemory", CUDA_ERROR_OUT_OF_MEMORY as u32),
        ("hipError_t_hipErrorNoDevice", CUDA_ERROR_NO_DEVICE as u32),
        ("hipError_t_hipErrorNotReady", CUDA_ERROR_NOT_READY as u32),
        ("hipError_t_hipErrorInvalidImage", CUDA_ERROR_INVALID_IMAGE as u32),
        ("hipError_t_hipErrorNoBinaryForGpu", CUDA_ERROR_NO_BINARY_FOR_GPU as u32),
        ("hipError_t_hipErrorInvalidKernelFile", CUDA_ERROR_INVALID_PTX as u32),
    ];
    for headers in Headers::all() {
        for (name, value) in constants {
            assert_eq!(headers.constant(name), value, "{name}");
        }
    }
}

#[test]
#[ignore = "needs HIP's headers, which tools/check-hip installs"]
fn the_properties_have_the_layout_of_the_headers() {
    let fields = [
        ("name", offset_of!(DeviceProperties, name)),
        ("luid", offset_of!(DeviceProperties, luid)),
        ("totalGlobalMem", offset_of!(DeviceProperties, total_global_mem)),
        ("sharedMemPerBlock", offset_of!(DeviceProperties, shared_mem_per_block)),
        ("clockRate", offset_of!(DeviceProperties, clock_rate)),
        ("multiProcessorCount", offset_of!(DeviceProperties, multi_processor_count)),
        ("integrated", offset_of!(DeviceProperties, integrated)),
        ("pciBusID", offset_of!(DeviceProperties, pci_bus_id)),
        ("pciDeviceID", offset_of!(DeviceProperties, pci_device_id)),
        ("pciDomainID", offset_of!(DeviceProperties, pci_domain_id)),
        ("gcnArchName", offset_of!(DeviceProperties, gcn_arch_name)),
    ];
    for headers in Headers::all() {
        let (offsets, bytes) = headers.property_offsets();
        assert_eq!(fields.map(|(name, _)| (name, offsets[name])), fields);
        assert_eq!(bytes, size_of::<DeviceProperties>());
    }
}

#[test]
#[ignore = "needs ROCm, which tools/check-hip installs"]
fn the_real_runtime_has_every_function_and_starts_without_a_gpu() {
    let runtime = api(Vendor::Amd).unwrap();
    for (name, _) in hip_functions() {
        assert!(runtime.has(name), "{name}");
    }
    assert_eq!(driver_version(Vendor::Amd), Some((6, 3)));
    gpus_of(Vendor::Amd).unwrap();
    let error = check(Vendor::Amd, ("hipMalloc", CUDA_ERROR_OUT_OF_MEMORY as u32)).unwrap_err();
    assert!(error.is_out_of_memory() && error.to_string().contains("hipErrorOutOfMemory"), "{error}");
}
