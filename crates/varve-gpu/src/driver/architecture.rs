//! The kinds of GPU, and what kernels are compiled to for them.

use std::fmt;
use std::str::FromStr;

/// Who made a GPU, and so which libraries drive it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Vendor {
    /// CUDA and NVRTC.
    Nvidia,
    /// HIP and hiprtc.
    Amd,
}

impl Vendor {
    /// The name of its programming interface.
    pub fn runtime(self) -> &'static str {
        match self {
            Self::Nvidia => "CUDA",
            Self::Amd => "HIP",
        }
    }

    /// The name of its run-time compiler.
    pub fn compiler(self) -> &'static str {
        match self {
            Self::Nvidia => "NVRTC",
            Self::Amd => "hiprtc",
        }
    }

    /// What to install where that compiler is missing.
    pub fn compiler_advice(self) -> &'static str {
        match self {
            Self::Nvidia => {
                "install the CUDA toolkit or the PyPI package nvidia-cuda-nvrtc, and put its library folder on the \
                 loader's path"
            }
            Self::Amd if cfg!(windows) => "install AMD's HIP SDK, 6.0 or later; HIP_PATH can name its folder",
            Self::Amd => "install ROCm 6.0 or later, with hiprtc and comgr; ROCM_PATH can name its folder",
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
        })
    }
}

/// An NVIDIA GPU's compute capability.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Capability(
    /// Ten times the major version plus the minor one, as in `sm_86`.
    pub u32,
);

impl Capability {
    /// The P100's, which is the least that the kernels run on.
    pub const OLDEST: Capability = Capability(60);
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 10, self.0 % 10)
    }
}

/// An AMD GPU's instruction set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gfx(
    /// The digits of its name, which are hexadecimal: `0x90a` for `gfx90a`.
    pub u32,
);

impl Gfx {
    /// Whether it is that of a Ryzen's integrated GPU. HIP's own flag only says how the driver has set its memory up.
    pub(super) fn is_of_a_processor(self) -> bool {
        matches!(self.0, 0x1033 | 0x1035..=0x1037 | 0x1103 | 0x1150..0x1160)
    }
}

/// Features may follow the name, as in `gfx90a:sramecc+:xnack-`.
impl FromStr for Gfx {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.split(':').next().and_then(|name| name.strip_prefix("gfx"));
        let number = digits.and_then(|digits| u32::from_str_radix(digits, 16).ok());
        number.map(Gfx).ok_or_else(|| format!("{text:?} is no name of an AMD instruction set"))
    }
}

impl fmt::Display for Gfx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gfx{:x}", self.0)
    }
}

/// A GPU's generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    /// One of NVIDIA's.
    Nvidia(Capability),
    /// One of AMD's.
    Amd(Gfx),
}

impl Architecture {
    /// Whose it is.
    pub fn vendor(self) -> Vendor {
        match self {
            Self::Nvidia(_) => Vendor::Nvidia,
            Self::Amd(_) => Vendor::Amd,
        }
    }

    /// Its own machine code.
    pub fn target(self) -> Target {
        match self {
            Self::Nvidia(capability) => Target::Cubin(capability),
            Self::Amd(gfx) => Target::CodeObject(gfx),
        }
    }

    /// Why the kernels cannot run on it, if they cannot.
    pub fn refusal(self) -> Option<String> {
        let lack = match self {
            Self::Nvidia(capability) if capability >= Capability::OLDEST => return None,
            Self::Nvidia(_) => {
                return Some(format!("it has {self}, and the kernels need a GTX 10 or a P100 at least"));
            }
            Self::Amd(Gfx(..0x1000)) => "runs only waves of 64 lanes",
            Self::Amd(Gfx(0x1000..0x1030)) => "is of RDNA 1",
            Self::Amd(Gfx(0x1030..0x1250)) => return None,
            Self::Amd(_) => "has other matrix instructions",
        };
        Some(format!("{self} {lack}, and the kernels need RDNA 2, 3 or 4, such as a Radeon RX 6000 to 9000"))
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nvidia(capability) => write!(f, "capability {capability}"),
            Self::Amd(gfx) => gfx.fmt(f),
        }
    }
}

/// What to compile to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// Machine code for one generation of NVIDIA's GPUs.
    Cubin(Capability),
    /// PTX, which the driver translates for this generation or any later one.
    Ptx(Capability),
    /// Machine code for one of AMD's instruction sets.
    CodeObject(Gfx),
}

impl Target {
    /// The NVIDIA generation whose features the code may use.
    pub fn capability(self) -> Option<Capability> {
        match self {
            Self::Cubin(capability) | Self::Ptx(capability) => Some(capability),
            Self::CodeObject(_) => None,
        }
    }

    /// Whose GPUs run the code.
    pub fn vendor(self) -> Vendor {
        if self.capability().is_some() { Vendor::Nvidia } else { Vendor::Amd }
    }

    /// Whether the code is for a GPU with 48 KiB of shared memory for a block.
    pub(crate) fn is_pascal(self) -> bool {
        self.capability().is_some_and(|capability| capability < Capability(70))
    }

    /// `HAS_MMA` in the kernels.
    pub(crate) fn has_mma(self) -> bool {
        self.capability() >= Some(Capability(75))
    }

    /// Whether a kernel may start before the one ahead of it has ended, by Hopper's programmatic dependent launch.
    pub(crate) fn has_overlap(self) -> bool {
        self.capability() >= Some(Capability(90))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cubin(capability) => write!(f, "sm_{}", capability.0),
            Self::Ptx(capability) => write!(f, "compute_{}", capability.0),
            Self::CodeObject(gfx) => gfx.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instruction_set_is_refused_by_name_unless_it_is_of_rdna_2_to_4() {
        let refusal = |name: &str| Architecture::Amd(name.parse().unwrap()).refusal().unwrap_or_default();
        assert_eq!(["gfx1030", "gfx1036", "gfx1100", "gfx1151", "gfx1201"].map(refusal), [""; 5]);
        assert!(refusal("gfx90a:sramecc+:xnack-").starts_with("gfx90a runs only waves of 64"));
        assert!(refusal("gfx1010:xnack-").starts_with("gfx1010 is of RDNA 1"));
        assert!(refusal("gfx1250").starts_with("gfx1250 has other"));
        assert!(["", "gfx", "sm_86", "gfx11-generic"].iter().all(|name| name.parse::<Gfx>().is_err()));
    }
}
