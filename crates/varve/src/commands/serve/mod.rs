//! `varve serve`: the HTTP APIs.

mod names;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::FromArgMatches;
use varve_engine::{Loading, Model, Options};
use varve_gguf::Gguf;
use varve_server::{Config, ModelConfig, RequestDefaults, StartHook};
use varve_text::Effort;

use crate::arguments::CommandLine;
use crate::model_arg::ModelArg;
use crate::model_test::{FirstStart, Tasks};
use crate::options::{EngineArgs, positive, tokens};
use crate::sampling_args::SamplingArgs;
use crate::settings::addresses;
use crate::{home, restart, text_file};

#[derive(clap::Args)]
pub struct Args {
    /// The models to offer, each as for `varve run`; the first is loaded at once, and answers to unknown names. With
    /// none, the saved settings apply
    #[arg(required = true)]
    model: Vec<PathBuf>,
    /// The address to listen on; any but loopback needs --api-key or --no-api-key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = addresses::listen_address)]
    host: IpAddr,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Open the web page in the browser
    #[arg(long)]
    open: bool,
    /// Keys of which a client must give one
    #[arg(long, value_name = "K[,K]", value_delimiter = ',', env = "VARVE_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// Let anybody who reaches the port use the server
    #[arg(long, conflicts_with = "api_key")]
    no_api_key: bool,
    /// Names by which clients reach the server, besides localhost and addresses; * for any
    #[arg(long, value_name = "NAME[,NAME]", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Web origins that may call the API, such as https://chat.example.org; * for any
    #[arg(long, value_name = "URL[,URL]", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// Hosts from which a request may have images downloaded; * for any, those of your own network included
    #[arg(long, value_name = "NAME[,NAME]", value_delimiter = ',')]
    allow_image_host: Vec<String>,
    /// Requests that may wait for a slot; further ones get status 429
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// The most models that are loaded at once [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = positive)]
    models_max: Option<usize>,
    /// Free a model's VRAM and RAM after this long without a request; the next one loads it again
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    idle_unload: Option<usize>,
    /// How long open requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain: u32,
    /// The first model's name in /v1/models
    #[arg(long, value_name = "NAME", alias = "alias")]
    model_name: Option<String>,
    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// For requests that state none: none, minimal, low, medium, high, xhigh or max
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<Effort>,
    /// The most tokens of reasoning, for requests that state none
    #[arg(long, value_name = "N", value_parser = tokens::<usize>)]
    reasoning_budget: Option<usize>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

/// `lines` has a command line of this verb for each model.
pub fn run(lines: &[CommandLine]) -> Result<()> {
    let mut all = Vec::new();
    for line in lines {
        let (_, matches) = line.matches.subcommand().context("there is no verb")?;
        let mut args = Args::from_arg_matches(matches)?;
        args.model_name = args.model_name.filter(|name| !name.trim().is_empty()).or(line.name.clone());
        all.push(args);
    }
    let config = all[0].server_config()?;
    let mut models = all.iter().map(Args::model_config).collect::<Result<Vec<_>>>()?;
    names::assign(&mut models, &all.iter().map(|args| args.model[0].as_path()).collect::<Vec<_>>())?;
    match varve_server::serve(config, models) {
        Err(varve_server::Error::Engine(cause)) => Err(restart::restart(&cause)),
        outcome => Ok(outcome?),
    }
}

impl Args {
    fn server_config(&self) -> Result<Config> {
        Ok(Config {
            address: SocketAddr::new(self.host, self.port),
            opens_page: self.open && !restart::is_restarted(),
            api_keys: self.api_key.clone(),
            is_open: self.no_api_key,
            allowed_hosts: addresses::parse_list("--allow-host", &self.allow_host, addresses::server_name)?,
            allowed_origins: addresses::parse_list("--allow-origin", &self.allow_origin, addresses::origin)?,
            image_hosts: addresses::parse_list(
                "--allow-image-host",
                &self.allow_image_host,
                addresses::image_host,
            )?,
            queue: self.queue.into(),
            drain: Duration::from_secs(self.drain.into()),
            max_loaded_models: self.models_max,
            catalogue_name: names::catalogue_name,
            token_folder: home::token_folder(),
        })
    }

    fn model_config(&self) -> Result<ModelConfig> {
        let sampling = self.sampling.stated()?;
        let mut engine = self.engine.to_learning_options()?;
        engine.plan.concurrent = true;
        let source = ModelArg::new(self.model[0].clone());
        let options = engine.clone();
        let open = move |report: &(dyn Fn(Loading) + Sync)| {
            let report = |task, done, total| report(Loading { task, done, total });
            let opened = source.path_with(&report).and_then(|path| {
                let gguf = Gguf::open(path)?;
                let mut model = Model::load(&gguf)?;
                source.load_vision_encoder_with(&mut model, &options, &report)?;
                Ok((gguf, model))
            });
            opened.map_err(|error| varve_hub::redact_urls(&format!("{error:#}")))
        };
        Ok(ModelConfig {
            on_start: Some(self.self_test(engine.clone())),
            name: self.model_name.clone(),
            idle_unload: self.idle_unload.map(|seconds| Duration::from_secs(seconds as u64)),
            chat_template: self
                .chat_template
                .as_deref()
                .map(|path| text_file::read(Some(path)))
                .transpose()?,
            defaults: RequestDefaults {
                effort: self.reasoning_effort,
                reasoning_budget: self.reasoning_budget,
                sampling,
            },
            ..ModelConfig::new(Box::new(open), engine)
        })
    }

    /// Only the model's first load in this process looks whether it needs its self-test, so that no swap waits for one.
    fn self_test(&self, options: Options) -> StartHook {
        let source = ModelArg::new(self.model[0].clone());
        let has_started = AtomicBool::new(false);
        Box::new(move |engine, tokenizer, chat, progress| {
            if !has_started.swap(true, Ordering::Relaxed)
                && let Some(test) = FirstStart::of(&source, engine.model(), &options)
            {
                test.run(engine, &options, || Tasks::new(tokenizer, chat), progress);
            }
        })
    }
}
