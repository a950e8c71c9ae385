//! Compiles kernel sources in parallel, through a disk cache.

use std::cmp::Reverse;
use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use super::binary_cache::{self, BinaryCache};
use super::rtc::{Job, Rtc};
use super::{Capability, Error, Result, Target, Vendor, driver_version, nvrtc_search, rocm_search};

/// A compiler recurses deeply on unrolled code.
const COMPILER_STACK_BYTES: usize = 64 << 20;
/// The version of a cache entry's layout. It is part of the key, so an entry of another version is never opened.
const ENTRY_VERSION: u32 = 2;

/// One translation unit.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Source {
    /// The file name that diagnostics show.
    pub name: String,
    /// CUDA C++.
    pub text: String,
}

/// The libraries that may compile for one target, in the order in which they are tried. It needs no driver.
///
/// Those of NVRTC come from the loader's path, then from [added folders](super::add_nvrtc_folder), then from the CUDA
/// toolkits. If none works for a [`Target::Cubin`], those that are older than the GPU are asked for PTX.
#[derive(Debug)]
pub struct CompilerChain {
    target: Target,
    cache: Option<Arc<BinaryCache>>,
}

impl CompilerChain {
    /// Compiled kernels are kept in `cache_folder`, if there is one.
    pub fn new(target: Target, cache_folder: Option<&Path>) -> Self {
        Self { target, cache: cache_folder.map(|folder| Arc::new(BinaryCache::new(folder.to_owned()))) }
    }

    /// Runs `work` with one compiler after another, until it succeeds or fails through no fault of the compiler.
    pub fn try_each<T>(&self, mut work: impl FnMut(&Compiler) -> Result<T>) -> Result<T> {
        let mut reasons = Vec::new();
        let mut attempt = |compiler: Compiler, reasons: &mut Vec<String>| match work(&compiler) {
            Err(error) if error.blames_compiler() => {
                reasons.push(format!("{compiler} failed: {error}"));
                None
            }
            result => {
                if !reasons.is_empty() {
                    tracing::debug!("using {compiler}, because {}", reasons.join("; "));
                }
                Some(result)
            }
        };

        let Some(capability) = self.target.capability() else {
            for library in rocm_search::compilers() {
                match library.map(|rtc| attempt(self.compiler(&rtc, self.target), &mut reasons)) {
                    Ok(Some(result)) => return result,
                    Ok(None) => {}
                    Err(reason) => reasons.push(reason),
                }
            }
            return Err(self.failure(reasons, "hiprtc"));
        };

        let newest_major = driver_version(Vendor::Nvidia).map_or(u32::MAX, |(major, _)| major);
        let mut ptx_compilers = Vec::new();
        for library in nvrtc_search::libraries() {
            let nvrtc = match library {
                Ok(nvrtc) => nvrtc,
                Err(reason) => {
                    reasons.push(reason);
                    continue;
                }
            };
            if nvrtc.version.0 > newest_major {
                reasons.push(format!("{} is newer than the driver", nvrtc.path.display()));
            } else if !nvrtc.architectures.contains(&capability.0) {
                reasons.push(format!("{} does not know this GPU", nvrtc.path.display()));
                ptx_compilers.extend(self.ptx_fallback(&nvrtc).map(|target| self.compiler(&nvrtc, target)));
            } else if let Some(result) = attempt(self.compiler(&nvrtc, self.target), &mut reasons) {
                return result;
            }
        }
        ptx_compilers.sort_by_key(|compiler| Reverse(compiler.target.capability()));
        let result = ptx_compilers.into_iter().find_map(|compiler| attempt(compiler, &mut reasons));
        result.unwrap_or_else(|| Err(self.failure(reasons, &nvrtc_search::names(newest_major).join(" or "))))
    }

    fn compiler(&self, rtc: &Arc<Rtc>, target: Target) -> Compiler {
        Compiler { rtc: Arc::clone(rtc), target, cache: self.cache.clone() }
    }

    fn failure(&self, reasons: Vec<String>, sought: &str) -> Error {
        let reasons = if reasons.is_empty() { format!("found no {sought}") } else { reasons.join("; ") };
        Error::NoCompiler { target: self.target, reasons }
    }

    /// The newest PTX from `nvrtc` that the GPU can run. A PTX target is the user's choice, and is never replaced.
    fn ptx_fallback(&self, nvrtc: &Rtc) -> Option<Target> {
        let Target::Cubin(gpu) = self.target else { return None };
        let known = nvrtc.architectures.iter().copied().map(Capability);
        known.filter(|known| (Capability::OLDEST..gpu).contains(known)).max().map(Target::Ptx)
    }
}

/// One NVRTC or hiprtc library, the target that it compiles to, and a cache.
#[derive(Clone, Debug)]
pub struct Compiler {
    rtc: Arc<Rtc>,
    target: Target,
    cache: Option<Arc<BinaryCache>>,
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rtc { vendor, release, path, .. } = &*self.rtc;
        write!(f, "{} {release} ({}) for {}", vendor.compiler(), path.display(), self.target)
    }
}

impl Compiler {
    /// What it compiles to.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The library's version, as (major, minor).
    pub fn version(&self) -> (u32, u32) {
        self.rtc.version
    }

    /// Its name, its version and its target, without the path, which may hold the user's name.
    pub(crate) fn release(&self) -> String {
        format!("{} {} for {}", self.rtc.vendor.compiler(), self.rtc.release, self.target)
    }

    /// Gives one binary per source, in order. `headers` are the (name, text) pairs that sources may include.
    ///
    /// `progress(done, total)` is called on this thread and counts only sources that the cache lacks.
    pub(crate) fn compile_all(
        &self,
        sources: &[Source],
        headers: &[(&str, &str)],
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Vec<Vec<u8>>> {
        let jobs: Vec<Job<'_>> =
            sources.iter().map(|source| Job::new(&source.name, &source.text, headers, self.target)).collect();
        let cached = |job| self.cache.as_ref().and_then(|cache| cache.get(&self.key(job)));
        let mut binaries: Vec<Option<Vec<u8>>> = jobs.iter().map(cached).collect();
        let missing: Vec<usize> = (0..jobs.len()).filter(|&index| binaries[index].is_none()).collect();
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(missing.len());
        let next = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            let (sender, results) = mpsc::channel();
            for _ in 0..workers {
                let sender = sender.clone();
                let jobs = &jobs;
                let missing = &missing;
                let next = &next;
                let work = move || {
                    // The receiver goes at the first error, which stops the workers.
                    while let Some(&index) = missing.get(next.fetch_add(1, Ordering::Relaxed))
                        && sender.send((index, self.compile(&jobs[index]))).is_ok()
                    {}
                };
                let thread =
                    std::thread::Builder::new().name("compiler".into()).stack_size(COMPILER_STACK_BYTES);
                thread.spawn_scoped(scope, work).map_err(|error| Error::Thread(error.to_string()))?;
            }
            drop(sender);
            if !missing.is_empty() {
                progress(0, missing.len());
            }
            for (done, (index, binary)) in results.into_iter().enumerate() {
                binaries[index] = Some(binary?);
                progress(done + 1, missing.len());
            }
            Ok(())
        })?;
        if let Some(cache) = self.cache.as_ref().filter(|_| !missing.is_empty()) {
            cache.prune(binary_cache::MAX_BYTES);
        }
        Ok(binaries.into_iter().flatten().collect())
    }

    fn key(&self, job: &Job<'_>) -> String {
        let preamble = format!("{ENTRY_VERSION} {} {}", self.rtc.release, job.headers.len());
        let headers = job.headers.iter().flat_map(|&(name, text)| [name, text]);
        let options = job.options.iter().map(String::as_str);
        binary_cache::key([&preamble, job.name, job.text].into_iter().chain(headers).chain(options))
    }

    fn compile(&self, job: &Job<'_>) -> Result<Vec<u8>> {
        let binary = self.rtc.compile(job).map_err(|log| Error::Compile { name: job.name.into(), log })?;
        if let Some(cache) = &self.cache {
            cache.put(&self.key(job), &binary);
        }
        Ok(binary)
    }
}
