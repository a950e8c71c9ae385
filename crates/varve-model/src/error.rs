//! Why a GGUF is not a model that can run.

/// The result of building a model.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a GGUF is not a model that can run. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file is damaged, or a key is missing or has the wrong type.
    #[error(transparent)]
    Gguf(#[from] varve_gguf::Error),
    /// The architecture is not one of ours.
    #[error("the architecture `{0}` is not supported; varve runs {known}", known = known_architectures())]
    Architecture(String),
    /// A metadata value is impossible, or contradicts another.
    #[error("metadata key `{key}` is {found}, but must be {rule}")]
    Value {
        /// The key.
        key: String,
        /// Its value.
        found: String,
        /// What it has to be.
        rule: String,
    },
    /// A tensor that the metadata calls for is in no shard.
    #[error("tensor `{0}` is missing from the model")]
    MissingTensor(String),
    /// A tensor is there neither by itself nor merged with others.
    #[error("tensor `{part}` is missing from the model, and so is its merged form `{merged}`")]
    MissingMerged {
        /// Its own name.
        part: String,
        /// The name of the tensor that would contain it.
        merged: String,
    },
    /// A tensor's shape contradicts the metadata.
    #[error("tensor `{tensor}` has the shape {found:?}, but the metadata calls for {expected:?}")]
    Shape {
        /// The tensor's name.
        tensor: String,
        /// Its shape, row length first.
        found: Vec<usize>,
        /// The shape that fits the model.
        expected: Vec<usize>,
    },
    /// The file is valid, but is or needs something that cannot run.
    #[error("{0}")]
    Unsupported(String),
}

fn known_architectures() -> String {
    crate::ARCHITECTURES.iter().map(|(name, _)| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
