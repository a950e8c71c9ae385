//! An AMD GPU's sensors, from the files of Linux's amdgpu driver. On other systems nothing is known.

use std::fs;
use std::path::{Path, PathBuf};

use varve_device::Sensors;

/// One GPU's folder in sysfs.
pub struct Amdgpu(PathBuf);

impl Amdgpu {
    pub fn at([domain, bus, device]: [u32; 3]) -> Self {
        Amdgpu(format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0").into())
    }

    pub fn drives_display(&self) -> Option<bool> {
        let connectors = children(&self.0.join("drm")).flat_map(|card| children(&card));
        let states = connectors.filter_map(|connector| fs::read_to_string(connector.join("enabled")).ok());
        states.map(|state| state.trim() == "enabled").max()
    }

    pub fn sensors(&self) -> Sensors {
        let hwmon = children(&self.0.join("hwmon")).next();
        let of_hwmon = |name: &str| number(&hwmon.as_ref()?.join(name));
        let watts = |microwatts: f64| microwatts / 1e6;
        let millidegrees = of_hwmon("temp1_input");
        Sensors {
            load: number(&self.0.join("gpu_busy_percent")).map(|percent| percent / 100.0),
            // A GPU has one of the two, by its generation.
            watts: of_hwmon("power1_average").or_else(|| of_hwmon("power1_input")).map(watts),
            watts_limit: of_hwmon("power1_cap").map(watts),
            celsius: millidegrees.map(|millidegrees| (millidegrees / 1e3) as u32),
            is_too_hot: millidegrees.zip(of_hwmon("temp1_crit")).is_some_and(|(now, limit)| now >= limit),
            spilled_bytes: None,
        }
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn number(file: &Path) -> Option<f64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_converted_and_what_has_no_file_is_none() {
        let folder = tempfile::tempdir().unwrap();
        let gpu = Amdgpu(folder.path().to_owned());
        assert_eq!((gpu.sensors(), gpu.drives_display()), (Sensors::default(), None));
        let write = |name: &str, text: &str| {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("gpu_busy_percent", "75");
        write("hwmon/hwmon3/power1_input", "212000000");
        write("hwmon/hwmon3/temp1_input", "61000");
        write("hwmon/hwmon3/temp1_crit", "100000");
        write("drm/card1/card1-DP-1/enabled", "disabled");
        let expected =
            Sensors { load: Some(0.75), watts: Some(212.0), celsius: Some(61), ..Sensors::default() };
        assert_eq!((gpu.sensors(), gpu.drives_display()), (expected, Some(false)));
        write("drm/card1/card1-HDMI-A-1/enabled", "enabled");
        write("hwmon/hwmon3/temp1_input", "100000");
        assert_eq!((gpu.sensors().is_too_hot, gpu.drives_display()), (true, Some(true)));
    }
}
