//! Compares a GPU's kernels with the CPU before its first use, so that a wrong driver, compiler or GPU gives an error
//! and not a plausible text.

mod checks;
mod report;
mod rig;

use std::collections::BTreeSet;
use std::sync::Mutex;

use varve_gpu::GpuBackend;

use self::checks::Check;
pub use self::report::{SelfTestReport, SelfTestResult};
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
    report: SelfTestReport,
}

impl SelfTest {
    fn new(gpu: usize, options: &MachineOptions) -> Result<Self> {
        let backend = GpuBackend::new(options.kernel_options());
        let subject = backend.describe_setup(gpu)?;
        let report = SelfTestReport::new(options.kernel_cache.as_deref(), "self-test-", &subject, &[]);
        Ok(SelfTest { gpu, backend, report })
    }

    fn has_passed(&self) -> bool {
        match self.report.result() {
            Some(result) => result == SelfTestResult::Passed,
            None => lock(&PASSED).contains(&self.report.setup),
        }
    }

    fn run(&self) -> Result<String> {
        let checks = checks::run_all(&self.backend, self.gpu)?;
        let table: String = checks.iter().map(|check| format!("{check}\n")).collect();
        let Some(failed) = checks.iter().find(|check| !check.has_passed()) else {
            lock(&PASSED).insert(self.report.setup.clone());
            self.report.save(SelfTestResult::Passed, &format!("\n{table}"));
            let worst = checks.iter().map(|check| check.error).fold(0.0, f32::max);
            return Ok(format!(
                "experts equal the CPU's bit for bit, and other ops are within {:.1}%",
                100.0 * worst
            ));
        };
        lock(&PASSED).remove(&self.report.setup);
        let suspects = suspects(&checks, failed);
        let kernels = if suspects.is_empty() { "unknown".to_owned() } else { suspects.join(", ") };
        let report =
            self.report.save(SelfTestResult::Failed, &format!("suspect kernels: {kernels}\n\n{table}"));
        Err(Error::SelfTest { gpu: self.gpu, check: failed.name.clone(), kernels, report })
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
