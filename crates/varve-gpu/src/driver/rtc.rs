//! The few calls of a run-time compiler that are needed. hiprtc has those of NVRTC, under its own prefix.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use libloading::Library;

use super::api::load_failure;
use super::{Gfx, Target, Vendor, rocm_search};

type Program = *mut c_void;
type Strings = *const *const c_char;
type CreateProgram =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;

/// `hiprtcVersion` gives 9.0 in every release, so the compiler is asked to put its real one into a binary.
const RELEASE_SOURCE: &str = r#"
    #define QUOTE(x) #x
    #define TEXT(x) QUOTE(x)
    extern "C" { __device__ char release[] = "release=" TEXT(HIP_VERSION_MAJOR) "." TEXT(HIP_VERSION_MINOR) "."
        TEXT(HIP_VERSION_PATCH); }
"#;

/// A loaded NVRTC or hiprtc library.
#[derive(Debug)]
pub(super) struct Rtc {
    library: Library,
    _companions: Vec<Library>,
    pub vendor: Vendor,
    /// The name or path that it was opened by.
    pub path: PathBuf,
    pub version: (u32, u32),
    /// The version as it is shown, which for hiprtc has a third number.
    pub release: String,
    /// The compute capabilities that NVRTC compiles for, such as 86. hiprtc has no such list.
    pub architectures: Vec<u32>,
}

impl Rtc {
    /// Gives `None` if there is no such library, and the cause if there is one that does not work. Each is loaded at
    /// most once in a process.
    pub fn open(vendor: Vendor, path: PathBuf) -> Outcome<Option<Arc<Self>>> {
        static OPENED: Mutex<BTreeMap<PathBuf, Option<Arc<Rtc>>>> = Mutex::new(BTreeMap::new());
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = opened.get(&path) {
            return Ok(known.clone());
        }
        let loaded = Self::load(vendor, &path)
            .map_err(|cause| format!("{} does not load: {cause}", path.display()))?;
        Ok(opened.entry(path).or_insert(loaded.map(Arc::new)).clone())
    }

    fn load(vendor: Vendor, path: &Path) -> Outcome<Option<Self>> {
        // Both compilers open further libraries by bare name, which fails off the loader's path unless they are loaded.
        // SAFETY: the initializers of all these libraries have no precondition.
        let open = |path: &Path| unsafe { Library::new(path) };
        let companions = if vendor == Vendor::Amd { rocm_search::companions(path) } else { Vec::new() };
        let _companions = companions.iter().flat_map(|path| open(path)).collect();
        let library = match open(path) {
            Ok(library) => library,
            Err(error) => return load_failure(&path.to_string_lossy(), &error).map_or(Ok(None), Err),
        };
        let (version, release, architectures) = Default::default();
        let mut rtc =
            Self { library, _companions, vendor, path: path.into(), version, release, architectures };
        match vendor {
            Vendor::Nvidia => {
                rtc.version = rtc.query_version()?;
                rtc.release = format!("{}.{}", rtc.version.0, rtc.version.1);
                rtc._companions.extend(open(&path.with_file_name(builtins_name(rtc.version))));
                rtc.architectures = rtc.query_architectures()?;
            }
            Vendor::Amd => {
                rtc.release = rtc.compile_release()?;
                let mut numbers = rtc.release.split('.').map(|number| number.parse().unwrap_or(0));
                rtc.version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
            }
        }
        Ok(Some(rtc))
    }

    fn query_version(&self) -> Outcome<(u32, u32)> {
        let mut major = 0;
        let mut minor = 0;
        type Version = unsafe extern "C" fn(*mut u32, *mut u32) -> c_int;
        // SAFETY: the signature is nvrtc.h's and the outputs are writable.
        unsafe { self.call("Version", |f: Version| f(&mut major, &mut minor)) }?;
        Ok((major, minor))
    }

    fn compile_release(&self) -> Outcome<String> {
        let any_target = Target::CodeObject(Gfx(0x1030));
        let binary = self.compile(&Job::new("release.cu", RELEASE_SOURCE, &[], any_target))?;
        let release = binary
            .split(|&byte| byte == 0)
            .find_map(|text| Some(String::from_utf8_lossy(text).split_once("release=")?.1.to_owned()));
        release.ok_or_else(|| "it does not tell its version".to_owned())
    }

    /// Looks a function up by its name without the prefix, and gives it to `invoke`; a missing symbol or a failure status is an error.
    ///
    /// # Safety
    /// `F` must be the function's signature.
    unsafe fn call<F: Copy>(&self, name: &str, invoke: impl FnOnce(F) -> c_int) -> Outcome<()> {
        let name = format!("{}{name}", self.vendor.compiler().to_lowercase());
        // SAFETY: the caller gives the right signature.
        let function =
            unsafe { self.library.get::<F>(name.as_str()) }.map_err(|error| format!("{name}: {error}"))?;
        match invoke(*function) {
            0 => Ok(()),
            status => Err(format!("{name} returned status {status}")),
        }
    }

    fn query_architectures(&self) -> Outcome<Vec<u32>> {
        type Query = unsafe extern "C" fn(*mut u32) -> c_int;
        let mut count = 0;
        // SAFETY: the signatures are nvrtc.h's, and the list has the length that the library asked for.
        unsafe {
            self.call("GetNumSupportedArchs", |f: Query| f(&mut count))?;
            let mut list = vec![0; count as usize];
            self.call("GetSupportedArchs", |f: Query| f(list.as_mut_ptr()))?;
            Ok(list)
        }
    }

    /// Compiles one source to a binary; the error is the compiler's log.
    pub fn compile(&self, job: &Job<'_>) -> Outcome<Vec<u8>> {
        let source = CStrings::new([job.text, job.name])?;
        let names = CStrings::new(job.headers.iter().map(|header| header.0))?;
        let texts = CStrings::new(job.headers.iter().map(|header| header.1))?;
        let options = CStrings::new(job.options.iter().map(String::as_str))?;
        let mut program: Program = std::ptr::null_mut();
        type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
        // SAFETY: the signatures are nvrtc.h's, the strings outlive the calls, and the program is not used
        // after it is destroyed.
        unsafe {
            self.call("CreateProgram", |f: CreateProgram| {
                let text = source.pointers[0];
                let name = source.pointers[1];
                f(&mut program, text, name, names.count(), texts.pointers.as_ptr(), names.pointers.as_ptr())
            })?;
            let compile = |f: Compile| f(program, options.count(), options.pointers.as_ptr());
            let binary = match (self.call("CompileProgram", compile), job.target) {
                (Ok(()), Target::Cubin(_)) => self.output(program, "GetCUBIN"),
                (Ok(()), Target::Ptx(_)) => self.output(program, "GetPTX"),
                (Ok(()), Target::CodeObject(_)) => self.output(program, "GetCode"),
                (Err(status), _) => {
                    let log = self.output(program, "GetProgramLog").unwrap_or_default();
                    Err(format!("{}{status}", String::from_utf8_lossy(&log).trim_end_matches('\0')))
                }
            };
            self.call("DestroyProgram", |f: Destroy| f(&mut program))?;
            binary
        }
    }

    /// Fetches one of a program's outputs through `getter` and its `…Size` twin.
    ///
    /// # Safety
    /// `program` must be alive, and `getter` must be one of the library's byte getters.
    unsafe fn output(&self, program: Program, getter: &str) -> Outcome<Vec<u8>> {
        type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
        let mut len = 0;
        // SAFETY: all getters share these signatures, and the buffer has the size that was asked for.
        unsafe {
            self.call(&format!("{getter}Size"), |f: Size| f(program, &mut len))?;
            let mut bytes = vec![0; len];
            self.call(getter, |f: Get| f(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

pub(super) type Outcome<T> = std::result::Result<T, String>;

/// Everything that decides a binary, apart from the library.
pub(super) struct Job<'a> {
    pub name: &'a str,
    pub text: &'a str,
    pub headers: &'a [(&'a str, &'a str)],
    pub options: Vec<String>,
    pub target: Target,
}

impl<'a> Job<'a> {
    pub fn new(name: &'a str, text: &'a str, headers: &'a [(&'a str, &'a str)], target: Target) -> Self {
        // Contraction would change the rounding, so it is off, and kernels call `fmaf` where they want it.
        let mut options = match target.vendor() {
            Vendor::Nvidia => vec![format!("--gpu-architecture={target}"), "--fmad=false".into()],
            // NVRTC lets a list initializer narrow an integer, and by default clang does not.
            Vendor::Amd => {
                vec![
                    format!("--offload-arch={target}"),
                    "-ffp-contract=off".into(),
                    "-Wno-c++11-narrowing".into(),
                ]
            }
        };
        options.push("-std=c++17".into());
        Job { name, text, headers, options, target }
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Outcome<Self> {
        let owners: std::result::Result<Vec<_>, _> = texts.into_iter().map(CString::new).collect();
        let owners = owners.map_err(|error| error.to_string())?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}

fn builtins_name((major, minor): (u32, u32)) -> String {
    if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}
