//! The few NVRTC calls that are needed.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use libloading::Library;

use super::Target;
use super::api::load_failure;

type Program = *mut c_void;
type Strings = *const *const c_char;
type CreateProgram =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;

/// A loaded NVRTC library.
#[derive(Debug)]
pub(super) struct Nvrtc {
    library: Library,
    _builtins: Option<Library>,
    /// The name or path that it was opened by.
    pub path: PathBuf,
    pub version: (u32, u32),
    /// The compute capabilities that it compiles for, such as 86.
    pub architectures: Vec<u32>,
}

impl Nvrtc {
    /// Gives `None` if there is no such library, and the cause if there is one that does not work.
    pub fn load(path: &Path) -> Outcome<Option<Self>> {
        // SAFETY: NVRTC's initializers have no precondition.
        let library = match unsafe { Library::new(path) } {
            Ok(library) => library,
            Err(error) => return load_failure(&path.to_string_lossy(), &error).map_or(Ok(None), Err),
        };
        let mut nvrtc =
            Self { library, _builtins: None, path: path.into(), version: (0, 0), architectures: Vec::new() };
        let mut major = 0;
        let mut minor = 0;
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        // SAFETY: the signature is nvrtc.h's and the outputs are writable.
        unsafe { nvrtc.call("nvrtcVersion", |f: Version| f(&mut major, &mut minor)) }?;
        nvrtc.version = (major as u32, minor as u32);
        // NVRTC opens its builtins by bare name, which fails off the loader's path unless they are loaded.
        // SAFETY: that library holds only data.
        nvrtc._builtins = unsafe { Library::new(path.with_file_name(builtins_name(nvrtc.version))) }.ok();
        nvrtc.architectures = nvrtc.query_architectures()?;
        Ok(Some(nvrtc))
    }

    /// Looks a function up and gives it to `invoke`; a missing symbol or a failure status is an error.
    ///
    /// # Safety
    /// `F` must be the function's signature.
    unsafe fn call<F: Copy>(&self, name: &str, invoke: impl FnOnce(F) -> c_int) -> Outcome<()> {
        // SAFETY: the caller gives the right signature.
        let function = unsafe { self.library.get::<F>(name) }.map_err(|error| format!("{name}: {error}"))?;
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
            self.call("nvrtcGetNumSupportedArchs", |f: Query| f(&mut count))?;
            let mut list = vec![0; count as usize];
            self.call("nvrtcGetSupportedArchs", |f: Query| f(list.as_mut_ptr()))?;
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
            self.call("nvrtcCreateProgram", |f: CreateProgram| {
                let text = source.pointers[0];
                let name = source.pointers[1];
                f(&mut program, text, name, names.count(), texts.pointers.as_ptr(), names.pointers.as_ptr())
            })?;
            let compile = |f: Compile| f(program, options.count(), options.pointers.as_ptr());
            let binary = match (self.call("nvrtcCompileProgram", compile), job.target) {
                (Ok(()), Target::Cubin(_)) => self.output(program, "nvrtcGetCUBIN"),
                (Ok(()), Target::Ptx(_)) => self.output(program, "nvrtcGetPTX"),
                (Err(status), _) => {
                    let log = self.output(program, "nvrtcGetProgramLog").unwrap_or_default();
                    Err(format!("{}{status}", String::from_utf8_lossy(&log).trim_end_matches('\0')))
                }
            };
            self.call("nvrtcDestroyProgram", |f: Destroy| f(&mut program))?;
            binary
        }
    }

    /// Fetches one of a program's outputs through `getter` and its `…Size` twin.
    ///
    /// # Safety
    /// `program` must be alive, and `getter` must be one of NVRTC's byte getters.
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
