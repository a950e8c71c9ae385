//! What the operator may set.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use varve_engine::{Engine, Loading, Model, Options, PartialSampling};
use varve_gguf::Gguf;
use varve_text::{ChatFormat, Effort, Tokenizer};

use crate::Error;

/// The server's settings. It has no `Debug`, so that its keys cannot reach a log.
#[derive(Clone)]
pub struct Config {
    /// Where to listen; port 0 takes a free one.
    pub address: SocketAddr,
    /// Whether the web page is opened in the user's browser as soon as the port is open.
    pub opens_page: bool,
    /// A client must give one of these, if there are any.
    pub api_keys: Vec<String>,
    /// Allows an address beyond loopback without a key.
    pub is_open: bool,
    /// Names accepted in the `Host` header besides `localhost` and addresses; `*` for any.
    pub allowed_hosts: Vec<String>,
    /// Web origins that may call the API besides the server's own; `*` for any.
    pub allowed_origins: Vec<String>,
    /// Hosts that images may be downloaded from; `*` for any.
    pub image_hosts: Vec<String>,
    /// Requests that may wait for a slot.
    pub queue: usize,
    /// How long open requests may go on after a signal.
    pub drain: Duration,
    /// The most models that are loaded at once, however many would fit.
    pub max_loaded_models: Option<usize>,
    /// The catalogue's name of the model that a request's name stands for, if it is in the catalogue.
    pub catalogue_name: fn(&str) -> Option<String>,
    /// Where the file with the token for `/stop` goes. Without one, only a signal stops the server.
    pub token_folder: Option<PathBuf>,
}

/// Opens a model's file and loads the model with its vision encoder, reporting how far a download has come.
pub type ModelOpener = Box<dyn Fn(&(dyn Fn(Loading) + Sync)) -> Result<(Gguf, Model), String> + Send + Sync>;

/// Has a model's new engine to itself before any request does, and may report how far it has come.
pub type StartHook =
    Box<dyn Fn(&mut Engine, &Tokenizer, Option<&ChatFormat>, &dyn Fn(Loading)) + Send + Sync>;

/// A model that the server offers.
pub struct ModelConfig {
    /// Called again whenever the model's files have been closed.
    pub open: ModelOpener,
    /// Called at the end of each load.
    pub on_start: Option<StartHook>,
    /// The name in `/v1/models`. Only a server's only model may have none, and then goes by the name in its file.
    pub name: Option<String>,
    /// Further names by which a request can ask for it.
    pub aliases: Vec<String>,
    /// Its memory is freed after this long without a request.
    pub idle_unload: Option<Duration>,
    /// The source of a template, in place of the file's.
    pub chat_template: Option<String>,
    /// For what a request leaves open.
    pub defaults: RequestDefaults,
    /// The options with which its engine is started. The machine is opened with those of the first model.
    pub engine: Options,
}

/// What a request gets if it does not say otherwise.
#[derive(Clone, Copy, Default)]
pub struct RequestDefaults {
    /// The reasoning effort.
    pub effort: Option<Effort>,
    /// The limit on reasoning tokens.
    pub reasoning_budget: Option<usize>,
    /// Goes before what the model's file and its maker recommend.
    pub sampling: PartialSampling,
}

impl ModelConfig {
    /// A model with no settings of its own.
    pub fn new(open: ModelOpener, engine: Options) -> Self {
        ModelConfig {
            open,
            on_start: None,
            name: None,
            aliases: Vec::new(),
            idle_unload: None,
            chat_template: None,
            defaults: RequestDefaults::default(),
            engine,
        }
    }
}

impl Config {
    /// Loopback, with no key, no queue and no host for images.
    #[cfg(any(test, fuzzing))]
    pub fn for_tests() -> Self {
        Config {
            address: ([127, 0, 0, 1], 0).into(),
            opens_page: false,
            api_keys: Vec::new(),
            is_open: false,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            image_hosts: Vec::new(),
            queue: 0,
            drain: Duration::ZERO,
            max_loaded_models: None,
            catalogue_name: |_| None,
            token_folder: None,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.api_keys.iter().any(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(Error::BadKey);
        }
        if !self.address.ip().is_loopback() && self.api_keys.is_empty() && !self.is_open {
            return Err(Error::Unprotected(self.address.ip()));
        }
        Ok(())
    }
}
