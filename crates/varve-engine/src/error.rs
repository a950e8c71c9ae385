//! Why the engine could not start, or a request could not finish.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use varve_device::DeviceError;
use varve_plan::PlanError;

/// The result of anything the engine does.
pub type Result<T> = std::result::Result<T, Error>;

/// Why the engine could not start, or a request could not finish. Each message is complete by itself.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files are damaged or not supported.
    #[error("{0}")]
    Model(Arc<varve_model::Error>),
    /// The file of the draft head is damaged, or does not suit the model.
    #[error("--mtp {}: {cause}", path.display())]
    DraftHead {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        cause: Arc<varve_model::Error>,
    },
    /// The file of the vision encoder is damaged, or does not suit the model.
    #[error("--mmproj {}: {cause}", path.display())]
    VisionEncoder {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        cause: Arc<varve_model::Error>,
    },
    /// The options cannot be honoured on this machine.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// A device failed.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A GPU's kernels disagree with the CPU.
    #[error(
        "GPU {gpu} is not used, because its self-test finds wrong results for {check} (kernels: {kernels}). Undo any \
         overclocking, update the driver, or choose another device with --gpu. If it stays, please post {report}"
    )]
    SelfTest {
        /// Its number.
        gpu: usize,
        /// The first comparison that failed.
        check: String,
        /// The kernels that may be at fault.
        kernels: String,
        /// The path of the report, or its text if it could not be written.
        report: String,
    },
    /// The system refused something.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: &'static str,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
    /// The folder for conversations cannot be used.
    #[error("--conversation-dir {}: {cause}", path.display())]
    ConversationFolder {
        /// The folder.
        path: PathBuf,
        /// Why not.
        cause: Arc<io::Error>,
    },
    /// The request makes no sense.
    #[error("invalid request: {0}")]
    InvalidRequest(String),
    /// The request's [`Constraint`](crate::Constraint) failed.
    #[error("the output constraint failed: {0}")]
    Constraint(String),
    /// The prompt does not fit the context.
    #[error("prompt is too long: {tokens} tokens > {limit} maximum; shorten it or raise --max-context")]
    PromptTooLong {
        /// Tokens in the prompt.
        tokens: usize,
        /// Tokens in the context.
        limit: usize,
    },
    /// The model's output is not numbers.
    #[error("the logits at position {position} are NaN or infinite; the model file is probably damaged")]
    NonFiniteLogits {
        /// The index of the token that they follow.
        position: usize,
    },
    /// The scheduler panicked. A new engine may do better.
    #[error("the engine failed: {0}")]
    Crashed(String),
    /// The engine was dropped, or one of its threads died.
    #[error("the engine has stopped")]
    Stopped,
}

impl Error {
    /// Whether the engine or its hardware is lost, so that later requests will fail too.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Error::Crashed(_) | Error::Stopped) || self.is_lost_device()
    }

    /// Whether only a new process can use the hardware again.
    pub fn is_lost_device(&self) -> bool {
        matches!(self, Error::Device(DeviceError::Lost(_)))
    }

    /// For `map_err`: the system refused `action`.
    pub(crate) fn system(action: &'static str) -> impl Fn(io::Error) -> Error {
        move |cause| Error::System { action, cause: Arc::new(cause) }
    }

    /// For `map_err`: the prefix cache's folder cannot be used.
    pub(crate) fn conversation_folder(path: &Path) -> impl Fn(io::Error) -> Error {
        move |cause| Error::ConversationFolder { path: path.to_owned(), cause: Arc::new(cause) }
    }
}

impl From<varve_model::Error> for Error {
    fn from(error: varve_model::Error) -> Self {
        Error::Model(Arc::new(error))
    }
}

/// Refuses a request unless `holds`.
pub(crate) fn require(holds: bool, rule: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::InvalidRequest(rule())) }
}
