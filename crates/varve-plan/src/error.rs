//! Why there is no plan.

use varve_device::DeviceError;

/// Why there is no plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    /// An option cannot be honoured.
    #[error("{option}: {reason}")]
    Refused {
        /// The option as it is spelled on the command line.
        option: &'static str,
        /// Why not, and what would work.
        reason: String,
    },
    /// The model does not fit the machine.
    #[error("{0}")]
    DoesNotFit(String),
    /// The GPU's kernels cannot run the model.
    #[error("{0}")]
    Unsupported(String),
}

impl PlanError {
    pub(crate) fn refused(option: &'static str, reason: impl Into<String>) -> Self {
        PlanError::Refused { option, reason: reason.into() }
    }
}

impl From<DeviceError> for PlanError {
    fn from(error: DeviceError) -> Self {
        PlanError::Unsupported(error.to_string())
    }
}
