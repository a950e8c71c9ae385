//! NVIDIA's and AMD's GPUs as a [`Backend`].

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use varve_device::{
    Attention, Backend, Capabilities, Device, DeviceError, DeviceInfo, Footprint, PrefillScratch, Sensors,
    StageSetup, StageShape,
};

use crate::driver::{
    self, Amdgpu, Architecture, Capability, Compiler, CompilerChain, Context, GpuInfo, Nvml, Target, Vendor,
};
use crate::kernels::Variant;
use crate::lower::{
    self, LoweredStage, MAX_PREFETCH_ROWS, MAX_PREFETCHES, MissPath, SHORT_PREFILL_ROWS, TargetLimits,
    Watchdog,
};
use crate::{GpuDevice, Result, kernels};

/// How kernels are compiled and run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KernelOptions {
    /// The folder in which compiled kernels are kept between runs.
    pub cache: Option<PathBuf>,
    /// The compute capability, such as 75, of an older GPU whose code paths are to run in place of the GPU's own.
    pub generation: Option<u32>,
    /// Whether the host waits for the CPU's experts even where a kernel could.
    pub waits_on_host: bool,
}

/// Opens stages on GPUs. Making one loads no driver.
#[derive(Default)]
pub struct GpuBackend {
    kernels: KernelOptions,
    /// Loaded by the first reading of a sensor.
    nvml: OnceLock<(Option<Nvml>, Vec<GpuInfo>)>,
}

impl GpuBackend {
    /// A back end that compiles its kernels as `kernels` says.
    pub fn new(kernels: KernelOptions) -> Self {
        GpuBackend { kernels, nvml: OnceLock::new() }
    }

    /// As [`Backend::open`], for a caller that needs the concrete type.
    pub fn open_gpu(&self, stage: StageShape, setup: StageSetup) -> Result<GpuDevice> {
        let context = Context::open(setup.device)?;
        let GpuInfo { has_watchdog, sm_count, clock_khz, .. } = *context.info();
        let target = self.target(context.info())?;
        let watchdog = has_watchdog.then(|| Watchdog::new(sm_count, clock_khz, target.has_mma()));
        let mut lowered = LoweredStage::new(stage, TargetLimits { watchdog, ..limits_of(target) })?;
        if self.kernels.waits_on_host {
            lowered.layout.miss_path = MissPath::OnHost;
        }
        let compilers = CompilerChain::new(target, self.kernels.cache.as_deref());
        // Loading the experts can take minutes, so a machine with no compiler at all is told first.
        compilers.try_each(|_| Ok(()))?;
        GpuDevice::new(
            &context,
            &compilers,
            lowered,
            setup.expert_cache,
            (setup.load_experts)()?,
            setup.progress,
        )
    }

    /// Names all that could make the kernels go wrong on a GPU: the GPU, its driver, the compiler, and their source.
    pub fn describe_setup(&self, device: usize) -> Result<String> {
        let context = Context::open(device)?;
        let gpu = context.info();
        let compilers = CompilerChain::new(self.target(gpu)?, self.kernels.cache.as_deref());
        let compiler = compilers.try_each(|compiler| {
            kernels::check_compiler(compiler, Some(&context)).map(|()| compiler.release())
        })?;
        let [domain, bus, slot] = gpu.pci_address;
        Ok(format!(
            "GPU: {} at {domain:04x}:{bus:02x}:{slot:02x}\ndriver: {}\ncompiler: {compiler}\nkernels: {}\n",
            gpu.name,
            driver::describe_driver(gpu.vendor()),
            kernels::source_hash()
        ))
    }

    fn target(&self, gpu: &GpuInfo) -> Result<Target> {
        let refused = |cause: String| Err(DeviceError::Unsupported(cause));
        check_architecture(gpu)?;
        match (self.kernels.generation, gpu.architecture) {
            (None, own) => Ok(own.target()),
            (Some(asked), Architecture::Nvidia(own)) if (Capability::OLDEST.0..=own.0).contains(&asked) => {
                Ok(Target::Ptx(Capability(asked)))
            }
            (Some(asked), Architecture::Nvidia(own)) => refused(format!(
                "--kernel-generation {asked}: this GPU runs those from {} to {}",
                Capability::OLDEST.0,
                own.0
            )),
            (Some(asked), Architecture::Amd(own)) => {
                refused(format!("--kernel-generation {asked}: a GPU with {own} runs only its own kernels"))
            }
        }
    }
}

impl Backend for GpuBackend {
    fn probe(&self) -> Result<Vec<DeviceInfo>> {
        let describe = |gpu: GpuInfo| DeviceInfo {
            index: gpu.index,
            name: gpu.name,
            compute_units: gpu.sm_count as usize,
            memory_bytes: gpu.total_bytes,
        };
        Ok(driver::gpus()?.into_iter().map(describe).collect())
    }

    fn sensors(&self, device: usize) -> Sensors {
        let (nvml, gpus) = self.nvml.get_or_init(|| (Nvml::open(), driver::gpus().unwrap_or_default()));
        let Some(gpu) = gpus.get(device) else { return Sensors::default() };
        let of_driver = match gpu.vendor() {
            Vendor::Nvidia => nvml.as_ref().map(|nvml| nvml.sensors(gpu.pci_address)).unwrap_or_default(),
            Vendor::Amd => Amdgpu::at(gpu.pci_address).sensors(),
        };
        Sensors { spilled_bytes: gpu.spilled_bytes(), ..of_driver }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_prefetches: MAX_PREFETCHES,
            max_prefetch_rows: MAX_PREFETCH_ROWS,
            short_prefill_rows: SHORT_PREFILL_ROWS,
        }
    }

    fn kv_cell_bytes(&self, attention: &Attention) -> usize {
        lower::cell_bytes(attention)
    }

    fn footprint(&self, stage: StageShape) -> Result<Footprint> {
        Ok(LoweredStage::new(stage, TargetLimits::CUDA)?.footprint)
    }

    fn prefill_scratch(&self, stage: StageShape) -> PrefillScratch {
        lower::prefill_scratch(stage, TargetLimits::CUDA)
    }

    fn open(&self, stage: StageShape, setup: StageSetup) -> Result<Box<dyn Device>> {
        Ok(Box::new(self.open_gpu(stage, setup)?))
    }
}

/// Fails for a GPU that the kernels cannot run on.
pub fn check_architecture(gpu: &GpuInfo) -> Result<()> {
    let refusal =
        |cause| DeviceError::Unsupported(format!("GPU {} ({}) cannot be used: {cause}", gpu.index, gpu.name));
    gpu.architecture.refusal().map(refusal).map_or(Ok(()), Err)
}

fn limits_of(target: Target) -> TargetLimits {
    if target.is_pascal() { TargetLimits::PASCAL } else { TargetLimits::CUDA }
}

/// The memory that a stage needs with the kernels of `target`, or why they cannot run it.
pub fn footprint_for(target: Target, stage: StageShape) -> Result<Footprint> {
    Ok(LoweredStage::new(stage, limits_of(target))?.footprint)
}

/// One kernel file, compiled for some shapes and formats.
pub struct CompiledFile {
    /// The file, with its constants.
    pub name: String,
    /// A cubin, PTX or a code object.
    pub binary: Vec<u8>,
    /// The kernels that are launched, and the most dynamic shared memory of their launches.
    pub kernels: BTreeMap<&'static str, usize>,
}

/// Compiles every kernel that a stage can launch. It needs no GPU.
pub fn compile_kernels(compiler: &Compiler, stage: StageShape) -> Result<Vec<CompiledFile>> {
    let lowered = LoweredStage::new(stage, limits_of(compiler.target()))?;
    let binaries = kernels::compile(compiler, &lowered.kernels, &|_, _| ())?;
    let file = |((variant, kernels), binary): ((Variant, _), _)| {
        let constants: String =
            variant.constants.iter().map(|(name, value)| format!(" {name}={value}")).collect();
        CompiledFile { name: format!("{}{constants}", variant.file), binary, kernels }
    };
    Ok(lowered.kernels.into_iter().zip(binaries).map(file).collect())
}
