//! Compares a GPU's kernels with the CPU before its first use, so that a wrong driver, compiler or GPU gives an error
//! and not a plausible text.

mod checks;
mod rig;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use sha2::{Digest, Sha256};
use varve_gpu::GpuBackend;
use varve_os::WholeFile;

use self::checks::Check;
use crate::threads::lock;
use crate::{Error, MachineOptions, Result};

/// The setups that have passed in this process, which may have no folder to note that in.
static PASSED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Runs each kind of op on GPU `gpu` and on the CPU, and describes how well they agree.
///
/// [`Engine::start`](crate::Engine::start) does this by itself for a GPU, a driver, a compiler and kernels that have not
/// yet passed together. A disagreement is an [`Error::SelfTest`].
pub fn self_test(gpu: usize, options: &MachineOptions) -> Result<String> {
    SelfTest::new(gpu, options)?.run()
}

/// Runs the self-test unless this setup has passed it before. `on_start` is called if it runs.
pub(crate) fn ensure_passed(gpu: usize, options: &MachineOptions, on_start: impl FnOnce()) -> Result<()> {
    if options.no_self_test {
        return Ok(());
    }
    let test = SelfTest::new(gpu, options)?;
    if !test.has_passed() {
        on_start();
        let agreement = test.run()?;
        tracing::info!("GPU {gpu} has passed its self-test: {agreement}");
    }
    Ok(())
}

struct SelfTest {
    gpu: usize,
    backend: GpuBackend,
    /// All that a result holds for. It starts the report.
    setup: String,
    /// The latest result for this setup, in a file that is named after it.
    report: Option<PathBuf>,
}

impl SelfTest {
    fn new(gpu: usize, options: &MachineOptions) -> Result<Self> {
        let backend = GpuBackend::new(options.kernel_options());
        let system = format!("{} on {}", std::env::consts::OS, std::env::consts::ARCH);
        let setup =
            format!("varve: {}, {system}\n{}", env!("CARGO_PKG_VERSION"), backend.describe_setup(gpu)?);
        let hash: String = Sha256::digest(&setup)[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let report = options.kernel_cache.as_ref().map(|folder| folder.join(format!("self-test-{hash}.txt")));
        Ok(SelfTest { gpu, backend, setup, report })
    }

    fn heading(&self, result: &str) -> String {
        format!("{}result: {result}\n", self.setup)
    }

    fn has_passed(&self) -> bool {
        let report = self.report.as_ref().and_then(|path| fs::read_to_string(path).ok());
        report.map_or_else(
            || lock(&PASSED).contains(&self.setup),
            |text| text.starts_with(&self.heading("passed")),
        )
    }

    fn run(&self) -> Result<String> {
        let checks = checks::run_all(&self.backend, self.gpu)?;
        let table: String = checks.iter().map(|check| format!("{check}\n")).collect();
        let Some(failed) = checks.iter().find(|check| !check.has_passed()) else {
            lock(&PASSED).insert(self.setup.clone());
            self.save(&format!("{}\n{table}", self.heading("passed")));
            let worst = checks.iter().map(|check| check.error).fold(0.0, f32::max);
            return Ok(format!(
                "experts equal the CPU's bit for bit, and other ops are within {:.1}%",
                100.0 * worst
            ));
        };
        lock(&PASSED).remove(&self.setup);
        let suspects = suspects(&checks, failed);
        let kernels = if suspects.is_empty() { "unknown".to_owned() } else { suspects.join(", ") };
        let report = format!("{}suspect kernels: {kernels}\n\n{table}", self.heading("FAILED"));
        let report = match self.save(&report) {
            Some(path) => path.display().to_string(),
            None => format!("this:\n{report}"),
        };
        Err(Error::SelfTest { gpu: self.gpu, check: failed.name.clone(), kernels, report })
    }

    /// A report that cannot be written only makes the next start test again.
    fn save(&self, text: &str) -> Option<&PathBuf> {
        let path = self.report.as_ref()?;
        let saved = fs::create_dir_all(path.parent()?).and_then(|()| WholeFile::save(path, text));
        saved.inspect_err(|error| tracing::warn!("cannot write {}: {error}", path.display())).ok()?;
        Some(path)
    }
}

/// The kernels of a failed check that no passed one has run. If there is none, one kernel is wrong only for some shapes
/// or formats, and all of them are suspect.
fn suspects<'a>(checks: &[Check], failed: &'a Check) -> Vec<&'a str> {
    let is_cleared =
        |kernel: &str| checks.iter().any(|check| check.has_passed() && check.kernels.contains(kernel));
    let all = failed.kernels.iter().map(String::as_str);
    let uncleared: Vec<_> = all.clone().filter(|kernel| !is_cleared(kernel)).collect();
    if uncleared.is_empty() { all.collect() } else { uncleared }
}
