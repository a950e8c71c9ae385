//! The commands of the terminal chat.

use varve_text::Effort;

pub const HELP: &str = "\
Ctrl-C stops an answer, and Ctrl-D leaves.
  /clear                start over
  /exit                 leave
  /set                  show the sampling settings
  /set NAME VALUE       change one, such as temperature, top-p, seed or max-tokens
  /set system TEXT      replace the system message
  /set think [LEVEL]    think before answering; /set nothink answers at once";

#[derive(Debug, PartialEq)]
pub enum SlashCommand {
    Exit,
    Clear,
    Help,
    ShowSettings,
    /// A sampling flag without its dashes, and its value.
    Set(String, String),
    System(String),
    /// `None` for the template's own effort.
    Think(Option<Effort>),
}

/// `None` if the line is a message. A path or a comment is one, and so is an unknown command with a space before it.
pub fn parse(line: &str) -> Option<Result<SlashCommand, String>> {
    let (name, rest) = first_word(line.trim_start().strip_prefix('/')?);
    let is_word =
        !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || "?_-".contains(letter));
    Some(match (name.to_lowercase().as_str(), rest) {
        ("exit" | "quit" | "bye", "") => Ok(SlashCommand::Exit),
        ("clear", "") => Ok(SlashCommand::Clear),
        ("help" | "?", "") => Ok(SlashCommand::Help),
        _ if !is_word || !line.starts_with('/') => return None,
        ("set", _) => parse_set(rest),
        _ => Err("that is no command, and was not sent; /help lists them, and a space before it makes it a message".into()),
    })
}

fn parse_set(arguments: &str) -> Result<SlashCommand, String> {
    // Ollama has this word before a sampling setting, and calls the limit on tokens `num_predict`.
    let (name, value) = match first_word(arguments) {
        (word, rest) if word.eq_ignore_ascii_case("parameter") => first_word(rest),
        words => words,
    };
    match (name.to_lowercase().replace('_', "-").as_str(), value) {
        ("", _) => Ok(SlashCommand::ShowSettings),
        ("num-predict", _) => Ok(SlashCommand::Set("max-tokens".into(), value.into())),
        ("system", _) => Ok(SlashCommand::System(value.into())),
        ("nothink" | "no-think", "") => Ok(SlashCommand::Think(Some(Effort::NONE))),
        ("think", "") => Ok(SlashCommand::Think(None)),
        ("think" | "reasoning-effort", _) => {
            value.parse().map(|effort| SlashCommand::Think(Some(effort))).map_err(|error| error.to_string())
        }
        (name, _) => Ok(SlashCommand::Set(name.into(), value.into())),
    }
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_looks_like_a_command_is_kept_from_the_model() {
        for message in ["Hi", "/etc/fstab is empty", "// a comment", "/* another */", "/ 2", " /think"] {
            assert_eq!(parse(message), None, "{message}");
        }
        for unknown in ["/load x", "/claer", "/clear all", "/set think hard"] {
            assert!(parse(unknown).unwrap().is_err(), "{unknown}");
        }
        let command = |line| parse(line).unwrap().unwrap();
        assert_eq!(command(" /Bye "), SlashCommand::Exit);
        let endless = format!("/set{}", " parameter".repeat(100_000));
        assert!(matches!(command(&endless), SlashCommand::Set(name, _) if name == "parameter"));
        assert_eq!(command("/set parameter top_p 0.5"), SlashCommand::Set("top-p".into(), "0.5".into()));
        assert_eq!(command("/set system Be\nbrief."), SlashCommand::System("Be\nbrief.".into()));
        assert_eq!(command("/set nothink"), SlashCommand::Think(Some(Effort::NONE)));
    }
}
