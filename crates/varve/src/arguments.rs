//! From what the user typed to a complete command line for each model.
//!
//! A settings file, Strata's command line and a bare `varve` all become flags of a verb, so that every option
//! is parsed in one place.

mod environment;
mod llama_server;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, value_parser};
use varve_hub::redact_urls;

use crate::model_arg::ModelArg;
use crate::printable::printable;
use crate::settings::offers::{Offer, holds_for_later_model};
use crate::settings::{self, MODEL, Settings, flag_of, strata};
use crate::{guide, nvrtc, questions, store};

const CONFIG: &str = "config";
const OPEN: &str = "--open";
const SERVE: &str = "serve";
const RUN: &str = "run";
/// The verbs that take `--config`.
const CONFIGURABLE: [&str; 3] = [SERVE, "bench", "plan"];
/// The verbs that run kernels.
const COMPILING: [&str; 5] = [SERVE, "bench", RUN, "logits", "perplexity"];

/// One model's share of what the user asked for. Only `serve` gets more than one.
pub struct CommandLine {
    /// With the model's settings as flags, and no other model.
    pub matches: ArgMatches,
    /// The name that the settings give the model.
    pub name: Option<String>,
}

/// Adds `--config` to the verbs that take it.
pub fn with_config(command: Command) -> Command {
    let config = Arg::new(CONFIG)
        .long(CONFIG)
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .help("Settings in TOML, or Strata's JSON file; flags override them")
        .help_heading(None);
    command.mut_subcommands(|verb| {
        if !CONFIGURABLE.contains(&verb.get_name()) {
            return verb;
        }
        verb.arg(config.clone()).mut_arg(MODEL, |model| model.required(false).required_unless_present(CONFIG))
    })
}

/// Parses `words`, which start with the program's name, into at least one command line. Exits for help and for mistakes
/// in usage.
pub fn parse(command: &Command, mut words: Vec<OsString>) -> Result<Vec<CommandLine>> {
    let command = &environment::unset_empty_variables(command);
    let serve = command.find_subcommand(SERVE).expect("serve is a verb");
    let is_flag = |word: &OsString| word.as_encoded_bytes().starts_with(b"-");
    let is_own_flag = |word: &OsString| ["-h", "--help", "-V", "--version"].iter().any(|flag| word == flag);
    let has_no_verb = words.get(1).is_none_or(|word| is_flag(word) && !is_own_flag(word));
    let mut says_yes = false;
    let mut of_strata = None;
    if has_no_verb {
        says_yes = words.extract_if(1.., |word| word == "--yes" || word == "-y").count() > 0;
        if words.iter().any(|word| word == "--serve") {
            let flags: Vec<_> = words.drain(1..).map(|word| word.to_string_lossy().into_owned()).collect();
            of_strata = Some(strata::from_command_line(&flags, serve)?);
        }
        words.insert(1, SERVE.into());
    }

    refuse_llama_server_flags(command, &words);

    // What is missing so far may be in a file. Any other mistake should not wait for the questions.
    if command
        .clone()
        .try_get_matches_from(&words)
        .is_err_and(|it| it.kind() != ErrorKind::MissingRequiredArgument)
    {
        matches_or_exit(command, words.clone());
    }
    let is_first_start = has_no_verb && guide::saved_file().is_ok_and(|file| !file.exists());
    if is_first_start && questions::is_double_clicked() && !words.contains(&OPEN.into()) {
        words.insert(2, OPEN.into());
    }
    let first_pass = command.clone().ignore_errors(true).get_matches_from(&words);
    let mut lines = Vec::new();
    if let Some((name, typed)) =
        first_pass.subcommand().filter(|(name, _)| CONFIGURABLE.contains(name) || *name == RUN)
    {
        let verb = command.find_subcommand(name).unwrap_or(serve);
        let offers = match of_strata {
            Some(common) => Settings { common, ..Settings::default() }.offers(&[], &[])?,
            None => offers(serve, verb, typed, has_no_verb.then_some(says_yes))?,
        };
        for (index, offer) in offers.iter().enumerate().take(if name == SERVE { usize::MAX } else { 1 }) {
            let flags = words_for(verb, typed, offer, index == 0)?;
            let matches = matches_or_exit(command, words[..2].iter().cloned().chain(flags).collect());
            lines.push(CommandLine { matches, name: offer.name.clone() });
        }
    }
    if lines.is_empty() {
        lines.push(CommandLine { matches: matches_or_exit(command, words), name: None });
    }

    let compiling = lines.iter().filter_map(|line| line.matches.subcommand());
    for (index, (_, verb)) in compiling.filter(|(name, _)| COMPILING.contains(name)).enumerate() {
        nvrtc::provide(verb.get_one("gpu").expect("--gpu has a default"), says_yes)?;
        if let Some(model) = verb.get_one::<PathBuf>(MODEL).filter(|_| has_no_verb && index == 0) {
            // The server would download without a progress bar.
            ModelArg::new(model.clone()).path()?;
        }
    }
    Ok(lines)
}

/// The models for `verb`, from the command line and from the settings that apply. `guided` is present for a bare
/// `varve`, and says whether to take the recommendations.
fn offers(serve: &Command, verb: &Command, typed: &ArgMatches, guided: Option<bool>) -> Result<Vec<Offer>> {
    let models: Vec<PathBuf> = typed.get_many(MODEL).into_iter().flatten().cloned().collect();
    let named_file = typed.try_get_one::<PathBuf>(CONFIG).ok().flatten();
    let reads_saved_file = [SERVE, RUN].contains(&verb.get_name());
    let saved_file = guide::saved_file().ok().filter(|file| reads_saved_file && file.exists());
    let file = match (named_file, guided, saved_file) {
        (Some(file), _, _) => file.clone(),
        (None, Some(says_yes), _) => guide::settings_file(models.first().map(PathBuf::as_path), says_yes)?,
        (None, None, Some(file)) if models.is_empty() => {
            tracing::info!("settings from {}", file.display());
            file
        }
        (None, None, saved_file) => {
            if let Some(file) = saved_file {
                tracing::info!("the settings in {} do not apply, since a model is named", file.display());
            }
            // The other verbs have their one command line already.
            return Settings::default().offers(if verb.get_name() == SERVE { &models } else { &[] }, &[]);
        }
    };
    let offers_pulled = named_file.is_none() && verb.get_name() == SERVE;
    let pulled = if offers_pulled { store::pulled_models() } else { Vec::new() };
    let mut offers = settings::read(&file, serve)?.offers(&models, &pulled)?;
    anyhow::ensure!(!offers.is_empty(), "{} names no model", file.display());
    if verb.get_name() == RUN {
        // A running server has locked its folder of conversations.
        let is_unused =
            |flag: &str| flag.starts_with("conversation-dir") || settings::find_arg(verb, flag).is_none();
        let unused = offers[0].settings.extract_if(.., |setting| is_unused(&setting.flag));
        let unused: Vec<String> = unused.map(|setting| setting.flag).collect();
        if !unused.is_empty() {
            tracing::info!("of the settings, these are only for the server: {}", unused.join(", "));
        }
    }
    Ok(offers)
}

/// Exits with advice if a verb that runs or plans a model is given any.
fn refuse_llama_server_flags(command: &Command, words: &[OsString]) {
    let takes_engine_options = |verb: &&Command| settings::find_arg(verb, "gpu").is_some();
    let verb = words.get(1).and_then(|name| command.find_subcommand(name)).filter(takes_engine_options);
    let lines = verb.map(|verb| llama_server::advice(verb, &words[2..])).unwrap_or_default();
    if !lines.is_empty() {
        let message = format!("these flags are llama-server's, not varve's\n  {}\n", lines.join("\n  "));
        exit(&clap::Error::raw(ErrorKind::UnknownArgument, printable(&message)));
    }
}

fn exit(error: &clap::Error) -> ! {
    let _ = error.print();
    if error.use_stderr() {
        questions::keep_error_readable();
    }
    std::process::exit(error.exit_code())
}

/// Clap's complaint quotes the word that it does not understand, which may be a URL with a password.
fn matches_or_exit(command: &Command, words: Vec<OsString>) -> ArgMatches {
    command.clone().try_get_matches_from(words).unwrap_or_else(|mut error| {
        for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand] {
            if let Some(ContextValue::String(word)) = error.get(kind)
                && let redacted = redact_urls(word)
                && redacted != *word
            {
                error.insert(kind, ContextValue::String(redacted));
                // A tip would repeat the word.
                error.remove(ContextKind::Suggested);
            }
        }
        exit(&error)
    })
}

/// The arguments of `verb` for one model: the flags that were `typed`, the settings that none of those overrides, and
/// the model.
pub fn words_for(verb: &Command, typed: &ArgMatches, offer: &Offer, is_first: bool) -> Result<Vec<OsString>> {
    let source = |arg: &Arg| typed.value_source(arg.get_id().as_str());
    let value = |arg: &Arg| typed.get_raw(arg.get_id().as_str()).and_then(Iterator::last).unwrap_or_default();
    let applies = |arg: &&Arg| {
        source(arg).is_some_and(|source| source != ValueSource::DefaultValue)
            && !arg.is_positional()
            && (is_first || holds_for_later_model(flag_of(arg), &value(arg).to_string_lossy(), &offer.model))
    };
    let given: Vec<&Arg> = verb.get_arguments().filter(applies).collect();
    let mut words = Vec::new();
    for arg in given.iter().filter(|arg| source(arg) == Some(ValueSource::CommandLine)) {
        for values in typed.get_raw_occurrences(arg.get_id().as_str()).into_iter().flatten() {
            let mut word = OsString::from(format!("--{}", flag_of(arg)));
            for (index, value) in values.enumerate().filter(|_| arg.get_action().takes_values()) {
                word.push(if index == 0 { "=" } else { "," });
                word.push(value);
            }
            words.push(word);
        }
    }
    let excludes = |a: &Arg, b: &Arg| verb.get_arg_conflicts_with(a).contains(&b);
    for setting in &offer.settings {
        let Some(arg) = settings::find_arg(verb, &setting.flag) else { continue };
        if !given.iter().any(|&other| other == arg || excludes(other, arg) || excludes(arg, other)) {
            words.extend(setting.to_word(arg)?);
        }
    }
    words.extend(["--".into(), offer.model.clone().into()]);
    Ok(words)
}

/// The value that a settings file gives each of `flags`; none if there is no such file.
pub fn saved_values<const N: usize>(
    command: &Command,
    file: &Path,
    flags: [&str; N],
) -> Result<[Option<String>; N]> {
    let serve = command.find_subcommand(SERVE).expect("serve is a verb");
    let saved = if file.exists() { settings::read(file, serve)?.common } else { Vec::new() };
    Ok(flags
        .map(|flag| saved.iter().find(|setting| setting.flag == flag).map(|setting| setting.value.clone())))
}
