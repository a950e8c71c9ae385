//! Why the engine could not start, or a request could not finish.

use std::io;
use std::sync::Arc;

use varve_device::DeviceError;
use varve_plan::PlanError;

/// The result of anything the engine does.
pub type Result<T> = std::result::Result<T, Error>;

/// Why the engine could not start, or a request could not finish. Each message is complete by itself.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The model's files are damaged or not supported.
    #[error("{0}")]
    Model(Arc<varve_model::Error>),
    /// The options cannot be honoured on this machine.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// A device failed.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The system refused something.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: &'static str,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
    /// The request makes no sense.
    #[error("invalid request: {0}")]
    InvalidRequest(String),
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
    /// The engine was dropped, or one of its threads died.
    #[error("the engine has stopped")]
    Stopped,
}

impl Error {
    /// For `map_err`: the system refused `action`.
    pub(crate) fn system(action: &'static str) -> impl Fn(io::Error) -> Error {
        move |cause| Error::System { action, cause: Arc::new(cause) }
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
