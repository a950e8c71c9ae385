//! A GPU's sensors, through the management library that comes with NVIDIA's driver. It is loaded at run time.

use std::ffi::{CString, c_char, c_void};
use std::ptr;

use libloading::Library;
use varve_device::Sensors;

const NAME: &str = if cfg!(windows) { "nvml.dll" } else { "libnvidia-ml.so.1" };
const SUCCESS: u32 = 0;
const CORE_SENSOR: u32 = 0;
/// `nvmlClocksThrottleReasonSwThermalSlowdown` and `HwThermalSlowdown`.
const THERMAL_SLOWDOWN: u64 = 0x20 | 0x40;

type Handle = *mut c_void;

/// The initialized library.
pub struct Nvml(Library);

impl Nvml {
    /// `None` if the library is absent or does not start.
    pub fn open() -> Option<Self> {
        Self::open_at(NAME)
    }

    fn open_at(path: &str) -> Option<Self> {
        let library = super::open_driver_library(path).ok()?;
        // SAFETY: this is the signature in `nvml.h`.
        unsafe {
            let status = library.get::<unsafe extern "C" fn() -> u32>("nvmlInit_v2").ok()?();
            (status == SUCCESS).then(|| Nvml(library))
        }
    }

    /// Finds a GPU by PCI domain, bus and device, as CUDA and NVML may number GPUs differently.
    pub fn sensors(&self, pci_address: [u32; 3]) -> Sensors {
        let Some(gpu) = self.gpu(pci_address) else { return Sensors::default() };
        let watts = |milliwatts: u32| f64::from(milliwatts) / 1e3;
        // SAFETY: each type is the one that its function fills in `nvml.h`.
        unsafe {
            let utilization = self.query::<[u32; 2]>("nvmlDeviceGetUtilizationRates", gpu);
            let slowdowns = self.query::<u64>("nvmlDeviceGetCurrentClocksThrottleReasons", gpu);
            Sensors {
                load: utilization.map(|[kernels, _memory]| f64::from(kernels) / 100.0),
                watts: self.query("nvmlDeviceGetPowerUsage", gpu).map(watts),
                watts_limit: self.query("nvmlDeviceGetEnforcedPowerLimit", gpu).map(watts),
                celsius: self.temperature(gpu),
                is_too_hot: slowdowns.is_some_and(|reasons| reasons & THERMAL_SLOWDOWN != 0),
            }
        }
    }

    fn gpu(&self, [domain, bus, device]: [u32; 3]) -> Option<Handle> {
        type Find = unsafe extern "C" fn(*const c_char, *mut Handle) -> u32;
        let id = CString::new(format!("{domain:08x}:{bus:02x}:{device:02x}.0")).ok()?;
        let mut gpu = ptr::null_mut();
        // SAFETY: this is the signature in `nvml.h`, and both pointers outlive the call.
        let status =
            unsafe { self.0.get::<Find>("nvmlDeviceGetHandleByPciBusId_v2").ok()?(id.as_ptr(), &mut gpu) };
        (status == SUCCESS).then_some(gpu)
    }

    fn temperature(&self, gpu: Handle) -> Option<u32> {
        type Read = unsafe extern "C" fn(Handle, u32, *mut u32) -> u32;
        let mut celsius = 0;
        // SAFETY: this is the signature in `nvml.h`, and the handle is this library's.
        let status =
            unsafe { self.0.get::<Read>("nvmlDeviceGetTemperature").ok()?(gpu, CORE_SENSOR, &mut celsius) };
        (status == SUCCESS).then_some(celsius)
    }

    /// # Safety
    /// `function` must take a handle and a pointer to a `T`, and `gpu` must come from [`Self::gpu`].
    unsafe fn query<T: Default>(&self, function: &str, gpu: Handle) -> Option<T> {
        let mut value = T::default();
        // SAFETY: the caller vouches for the signature.
        let status = unsafe {
            self.0.get::<unsafe extern "C" fn(Handle, *mut T) -> u32>(function).ok()?(gpu, &mut value)
        };
        (status == SUCCESS).then_some(value)
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: this is the signature in `nvml.h`. It undoes one `nvmlInit_v2`, and no handle outlives a reading.
        let _ = unsafe {
            self.0.get::<unsafe extern "C" fn() -> u32>("nvmlShutdown").map(|shut_down| shut_down())
        };
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    /// One hot GPU, whose power cannot be read and whose driver lacks the function for the limit.
    const STAND_IN: &str = r#"
        #include <string.h>
        int nvmlInit_v2(void) { return 0; }
        int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** GPU) { return strcmp(id, "00000000:2b:00.0"); }
        int nvmlDeviceGetUtilizationRates(void* GPU, unsigned* rates) { rates[0] = 75, rates[1] = 9; return 0; }
        int nvmlDeviceGetPowerUsage(void* GPU, unsigned* milliwatts) { return 3; }
        int nvmlDeviceGetTemperature(void* GPU, int sensor, unsigned* celsius) { *celsius = 88; return sensor; }
        int nvmlDeviceGetCurrentClocksThrottleReasons(void* GPU, unsigned long long* why) { *why = 0x24; return 0; }
    "#;

    #[test]
    fn what_a_driver_does_not_tell_is_none() {
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("nvml.so");
        assert!(Nvml::open_at(library.to_str().unwrap()).is_none());
        fs::write(folder.path().join("nvml.c"), STAND_IN).unwrap();
        let arguments = ["-shared", "-fPIC", "-o", "nvml.so", "nvml.c"];
        assert!(Command::new("cc").current_dir(&folder).args(arguments).status().unwrap().success());

        let nvml = Nvml::open_at(library.to_str().unwrap()).unwrap();
        let hot = Sensors { load: Some(0.75), celsius: Some(88), is_too_hot: true, ..Sensors::default() };
        assert_eq!(nvml.sensors([0, 0x2b, 0]), hot);
        assert_eq!(nvml.sensors([0, 1, 0]), Sensors::default());
    }
}
