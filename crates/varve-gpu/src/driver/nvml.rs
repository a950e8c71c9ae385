//! A GPU's sensors, read through NVML. That library comes with NVIDIA's driver, and is loaded at run time.

use std::env;
use std::path::{Path, PathBuf};

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use varve_device::Sensors;

/// The initialized library.
pub struct Nvml(nvml_wrapper::Nvml);

impl Nvml {
    /// Returns `None` if the library is absent or does not start.
    pub fn open() -> Option<Self> {
        if cfg!(windows) {
            // Given a bare name, Windows would also load a DLL from the program's folder or the working directory.
            let windows_folder = PathBuf::from(env::var_os("SystemRoot")?);
            Self::open_at(&windows_folder.join(r"System32\nvml.dll"))
        } else {
            Self::open_at(Path::new("libnvidia-ml.so.1"))
        }
    }

    fn open_at(library: &Path) -> Option<Self> {
        nvml_wrapper::Nvml::builder().lib_path(library.as_os_str()).init().ok().map(Nvml)
    }

    /// Finds the GPU by its PCI domain, bus and device, because CUDA and NVML may number GPUs differently.
    fn find(&self, [domain, bus, device]: [u32; 3]) -> Option<nvml_wrapper::Device<'_>> {
        self.0.device_by_pci_bus_id(format!("{domain:08x}:{bus:02x}:{device:02x}.0")).ok()
    }

    /// Such as `580.65.06`.
    pub fn driver_release(&self) -> Option<String> {
        self.0.sys_driver_version().ok()
    }

    pub fn drives_display(&self, pci_address: [u32; 3]) -> Option<bool> {
        self.find(pci_address)?.is_display_active().ok()
    }

    pub fn sensors(&self, pci_address: [u32; 3]) -> Sensors {
        let Some(gpu) = self.find(pci_address) else { return Sensors::default() };
        let watts = |milliwatts: u32| f64::from(milliwatts) / 1e3;
        let thermal = ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
        Sensors {
            load: gpu.utilization_rates().ok().map(|percent| f64::from(percent.gpu) / 100.0),
            watts: gpu.power_usage().ok().map(watts),
            watts_limit: gpu.enforced_power_limit().ok().map(watts),
            celsius: gpu.temperature(TemperatureSensor::Gpu).ok(),
            is_too_hot: gpu.current_throttle_reasons().is_ok_and(|reasons| reasons.intersects(thermal)),
            spilled_bytes: None,
        }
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
        int nvmlShutdown(void) { return 0; }
        int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** gpu) { return strcmp(id, "00000000:2b:00.0"); }
        int nvmlDeviceGetUtilizationRates(void* gpu, unsigned* rates) { rates[0] = 75; rates[1] = 9; return 0; }
        int nvmlDeviceGetDisplayActive(void* gpu, int* is_active) { *is_active = 1; return 0; }
        int nvmlDeviceGetPowerUsage(void* gpu, unsigned* milliwatts) { return 3; }
        int nvmlDeviceGetTemperature(void* gpu, int sensor, unsigned* celsius) { *celsius = 88; return sensor; }
        int nvmlDeviceGetCurrentClocksThrottleReasons(void* gpu, unsigned long long* why) { *why = 0x24; return 0; }
    "#;

    #[test]
    fn what_a_driver_does_not_tell_is_none() {
        let folder = tempfile::tempdir().unwrap();
        let library = folder.path().join("nvml.so");
        assert!(Nvml::open_at(&library).is_none());
        fs::write(folder.path().join("nvml.c"), STAND_IN).unwrap();
        let arguments = ["-shared", "-fPIC", "-o", "nvml.so", "nvml.c"];
        assert!(Command::new("cc").current_dir(&folder).args(arguments).status().unwrap().success());

        let nvml = Nvml::open_at(&library).unwrap();
        let hot = Sensors { load: Some(0.75), celsius: Some(88), is_too_hot: true, ..Sensors::default() };
        assert_eq!(nvml.sensors([0, 0x2b, 0]), hot);
        assert_eq!(nvml.sensors([0, 1, 0]), Sensors::default());
        assert_eq!([[0, 0x2b, 0], [0, 1, 0]].map(|gpu| nvml.drives_display(gpu)), [Some(true), None]);
    }
}
