//! Runs the binary and the engine on a back end of the test's choice.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use varve_engine::{Engine, Model, Options};

/// Makes each listed `fn(Backend)` a test on every back end.
macro_rules! on_every_backend {
    ($($body:ident),* $(,)?) => {
        mod cpu {
            $(#[test]
            fn $body() {
                super::$body(crate::harness::Backend::CPU);
            })*
        }

        mod on_gpu {
            $(#[test]
            #[ignore = "needs a GPU or tools/cuda-sim/run"]
            fn $body() {
                super::$body(crate::harness::Backend::GPU);
            })*
        }
    };
}

/// Where a test body runs its models.
#[derive(Clone, Copy)]
pub struct Backend {
    /// The value of `--gpu`.
    pub gpu: &'static str,
}

impl Backend {
    pub const CPU: Backend = Backend { gpu: "none" };
    pub const GPU: Backend = Backend { gpu: "0" };

    /// The same with two stages, for use with a layer split.
    pub fn split(self) -> Backend {
        if self.gpu == "0" { Backend { gpu: "0,0" } } else { self }
    }

    /// `varve VERB MODEL` on this back end.
    pub fn command(self, verb: &str, model: &Path) -> Command {
        let mut command = varve(verb, model);
        command.args(["--gpu", self.gpu]);
        command
    }

    /// Starts an engine on this back end, with the options that `choose` sets.
    pub fn engine(self, model: Model, choose: impl FnOnce(&mut Options)) -> Engine {
        Engine::start(model, &self.options(choose), &|_| {}).unwrap()
    }

    /// The options of such an engine.
    pub fn options(self, choose: impl FnOnce(&mut Options)) -> Options {
        let mut options = Options::default();
        options.plan.gpus = self.gpu.parse().unwrap();
        options.machine.kernel_cache = Some(Path::new(HOME).join("kernels"));
        options.machine.rates_file = Some(Path::new(HOME).join("rates.json"));
        // Tests run side by side.
        options.plan.threads = Some(1);
        choose(&mut options);
        options
    }

    /// `varve logits`, with its input and output in `folder`.
    pub fn logits_command(self, model: &Path, tokens: &[u32], folder: &TempDir) -> Command {
        let ids: Vec<String> = tokens.iter().map(u32::to_string).collect();
        fs::write(folder.path().join("ids.txt"), ids.join(" ")).unwrap();
        let mut command = self.command("logits", model);
        command.current_dir(folder).args([
            "--tokens",
            "ids.txt",
            "--out",
            "out.npy",
            "--stats",
            "stats.json",
        ]);
        command
    }

    /// The draft head's logits from `varve logits` with further `arguments`.
    pub fn draft_logits(self, model: &Path, tokens: &[u32], arguments: &[&str]) -> Logits {
        let folder = TempDir::new().unwrap();
        succeeds(
            self.logits_command(model, tokens, &folder).args(["--draft-out", "drafts.npy"]).args(arguments),
        );
        Logits::read(&folder.path().join("drafts.npy"))
    }

    /// The logits and the stats from `varve logits` with further `arguments`.
    pub fn logits(self, model: &Path, tokens: &[u32], arguments: &[&str]) -> (Logits, Value) {
        let folder = TempDir::new().unwrap();
        succeeds(self.logits_command(model, tokens, &folder).args(arguments));
        (Logits::read(&folder.path().join("out.npy")), read_json(&folder.path().join("stats.json")))
    }
}

/// Shared by all tests, so that kernels are compiled once.
const HOME: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/home");

/// `varve VERB MODEL`.
pub fn varve(verb: &str, model: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_varve"));
    command.env("VARVE_HOME", HOME).arg(verb).arg(model);
    command
}

/// The standard output of a command that must exit with 0.
pub fn succeeds(command: &mut Command) -> String {
    String::from_utf8(exits_with(command, 0).stdout).unwrap()
}

/// Checks that a command exits with `status`, prints no result, and names the `cause`.
pub fn fails(command: &mut Command, status: i32, cause: &str) {
    let Output { stdout, stderr, .. } = exits_with(command, status);
    let message = String::from_utf8_lossy(&stderr);
    assert!(message.contains(cause), "expected {cause:?} in: {message}");
    assert_eq!(String::from_utf8_lossy(&stdout), "");
}

fn exits_with(command: &mut Command, status: i32) -> Output {
    let output = command.output().unwrap();
    assert_eq!(
        output.status.code(),
        Some(status),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    output
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Tokens for a random model, the n-gram boundary among them. Each `seed` starts differently.
pub fn some_tokens(count: usize, seed: u32) -> Vec<u32> {
    (0..count as u32)
        .map(|index| if index % 13 == 7 { 256 } else { (seed + 31 * index * index + index) % 251 })
        .collect()
}

/// A float32 matrix from a `.npy` file.
#[derive(Debug)]
pub struct Logits {
    pub rows: Vec<Vec<f32>>,
}

impl Logits {
    pub fn read(path: &Path) -> Self {
        let file = fs::read(path).unwrap();
        assert_eq!(&file[..8], b"\x93NUMPY\x01\x00");
        let (header, data) = file[10..].split_at(usize::from(u16::from_le_bytes([file[8], file[9]])));
        let header = std::str::from_utf8(header).unwrap();
        let shape = header.strip_prefix("{'descr': '<f4', 'fortran_order': False, 'shape': (").unwrap();
        let (rows, columns) = shape.split_once(')').unwrap().0.split_once(", ").unwrap();
        let (rows, columns): (usize, usize) = (rows.parse().unwrap(), columns.parse().unwrap());
        assert_eq!(data.len(), rows * columns * 4);
        let row = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect();
        Logits { rows: data.chunks(columns * 4).map(row).collect() }
    }

    /// Checks that these are the last rows of `expected`, bit for bit.
    pub fn assert_ends(&self, expected: &Logits, what: &str) {
        let bits = |row: &[f32]| row.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
        let skipped = expected.rows.len() - self.rows.len();
        let differing = self.rows.iter().zip(&expected.rows[skipped..]).position(|(a, b)| bits(a) != bits(b));
        assert_eq!(differing, None, "{what}: a row differs");
    }

    /// Checks that these are `expected`, bit for bit.
    pub fn assert_equal(&self, expected: &Logits, what: &str) {
        assert_eq!(self.rows.len(), expected.rows.len(), "{what}");
        self.assert_ends(expected, what);
    }
}
