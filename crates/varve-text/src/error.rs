//! Why text could not be prepared for a model.

/// The result of loading a tokenizer or using a template.
pub type Result<T> = std::result::Result<T, Error>;

/// Why text could not be prepared for a model. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A tokenizer key is absent or has the wrong type.
    #[error(transparent)]
    Metadata(#[from] varve_gguf::Error),
    /// The vocabulary contradicts itself.
    #[error("the model's vocabulary is damaged: {0}")]
    Vocabulary(String),
    /// The tokenizer is of a kind that is not implemented.
    #[error("the model's tokenizer is not supported: {0}")]
    Unsupported(String),
    /// The file has no template.
    #[error("the model has no chat template (`tokenizer.chat_template`)")]
    NoTemplate,
    /// The template does not parse, or fails while it runs.
    #[error("the model's chat template failed: {0}")]
    Template(String),
    /// The template called `raise_exception`, so the fault is the conversation's.
    #[error("the model's chat template refuses this conversation: {0}")]
    Refused(String),
    /// The conversation has tools, and the template writes calls in a way that no parser here reads.
    #[error(
        "tools cannot be used with this model, because varve does not know the format in which its chat template writes \
         calls; leave the tools out, or give another template with --chat-template"
    )]
    UnknownCallStyle,
    /// The prompt has more tokens than it may.
    #[error("the prompt is too long, at {tokens} tokens")]
    TooLong {
        /// An estimate if it is more than twice the limit.
        tokens: usize,
    },
}
