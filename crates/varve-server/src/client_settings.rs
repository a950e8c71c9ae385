//! The settings that point a client at the server, for `varve connect` and the web page alike.
//!
//! The model's name usually comes from the model file, so it is untrusted, and so are the URL and the key. Each is
//! quoted to stay text wherever the snippet is pasted.

/// A program that can use the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    /// Anthropic's agent.
    ClaudeCode,
    /// OpenAI's agent.
    Codex,
    /// The OpenCode agent.
    Opencode,
    /// Anything that speaks OpenAI's API.
    Openai,
}

impl Client {
    /// In the order in which they are shown.
    pub const ALL: [Client; 4] = [Client::ClaudeCode, Client::Codex, Client::Opencode, Client::Openai];

    /// Its spelling on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Client::ClaudeCode => "claude-code",
            Client::Codex => "codex",
            Client::Opencode => "opencode",
            Client::Openai => "openai",
        }
    }

    /// Its name for people.
    pub fn title(self) -> &'static str {
        match self {
            Client::ClaudeCode => "Claude Code",
            Client::Codex => "Codex",
            Client::Opencode => "OpenCode",
            Client::Openai => "Any OpenAI client",
        }
    }
}

/// Whose syntax sets variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shell {
    /// sh, bash or zsh.
    Posix,
    /// The usual one on Windows.
    PowerShell,
}

impl Shell {
    /// An expression for exactly this text. Control characters are escaped, because a terminal would act on them.
    fn quote(self, text: &str) -> String {
        let escape = |character: char| match (self, character) {
            (Shell::Posix, '\'') => r"'\''".to_owned(),
            (Shell::Posix, control) if control.is_control() => {
                let bytes: String =
                    control.to_string().bytes().map(|byte| format!(r"\x{byte:02x}")).collect();
                format!("'$'{bytes}''")
            }
            // PowerShell also ends a string at a typographic quote.
            (Shell::PowerShell, quote @ ('\'' | '\u{2018}'..='\u{201b}')) => format!("{quote}{quote}"),
            (Shell::PowerShell, control) if control.is_control() => {
                format!("' + [char]{} + '", u32::from(control))
            }
            (_, other) => other.to_string(),
        };
        format!("'{}'", text.chars().map(escape).collect::<String>())
    }

    /// A line that does nothing. An interactive zsh has no comments by default, so there it is the command `:`.
    fn remark(self, text: &str) -> String {
        match self {
            Shell::Posix => format!(": {}\n", self.quote(text)),
            Shell::PowerShell => format!("# {}\n", text.replace(char::is_control, " ")),
        }
    }

    fn variables(self, pairs: &[(&str, &str)]) -> String {
        let line = |(name, value): &(&str, &str)| match self {
            Shell::PowerShell => format!("$env:{name} = {}\n", self.quote(value)),
            Shell::Posix => format!("export {name}={}\n", self.quote(value)),
        };
        pairs.iter().map(line).collect()
    }
}

/// A string literal that is valid in both JSON and TOML. It also escapes what a shell expands between double quotes,
/// in case it is pasted there, and `{`, because OpenCode replaces `{file:PATH}` and `{env:NAME}` before it parses.
fn config_string(text: &str) -> String {
    let escape = |character: char| {
        let is_special = matches!(character, '"' | '\\' | '$' | '`' | '!' | '{' | '\u{201c}'..='\u{201e}');
        if is_special || character.is_control() {
            format!(r"\u{:04x}", u32::from(character))
        } else {
            character.to_string()
        }
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// A server as its clients see it.
pub struct Endpoint {
    /// Without `/v1` or a last slash.
    pub url: String,
    /// `None` if the server wants none.
    pub key: Option<String>,
    /// The model's name.
    pub model: String,
    /// The most tokens in one sequence.
    pub context: u64,
}

impl Endpoint {
    /// Text to paste, whose first line says where.
    pub fn settings(&self, client: Client, shell: Shell) -> String {
        let Endpoint { url, model, context, .. } = self;
        // Clients insist on a key even where the server wants none.
        let key = self.key.as_deref().unwrap_or("none");
        let api = format!("{url}/v1");
        let answer = (context / 4).min(32_000);
        match client {
            Client::ClaudeCode => {
                let pairs = [
                    ("ANTHROPIC_BASE_URL", url.as_str()),
                    ("ANTHROPIC_AUTH_TOKEN", key),
                    ("ANTHROPIC_MODEL", model),
                    ("ANTHROPIC_DEFAULT_HAIKU_MODEL", model),
                    ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &context.to_string()),
                    ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &answer.to_string()),
                ];
                shell.remark("Claude Code: run these lines, then start claude") + &shell.variables(&pairs)
            }
            Client::Codex => {
                // The key is in the file, since a variable would have to be set in every shell that starts Codex.
                let headers = self.key.as_ref().map_or(String::new(), |key| {
                    format!(
                        ", http_headers = {{ Authorization = {} }}",
                        config_string(&format!("Bearer {key}"))
                    )
                });
                format!(
                    "# Codex: put this at the top of ~/.codex/config.toml\n\
                     model = {model}\nmodel_provider = \"varve\"\nmodel_context_window = {context}\n\
                     model_auto_compact_token_limit = {limit}\n\
                     model_providers.varve = {{ name = \"varve\", base_url = {api}, wire_api = \"responses\"\
                     {headers} }}\n",
                    model = config_string(model),
                    api = config_string(&api),
                    limit = context - answer,
                )
            }
            Client::Opencode => format!(
                r#"// OpenCode: save this as opencode.jsonc
{{
  "model": {qualified_model},
  "provider": {{
    "varve": {{
      "npm": "@ai-sdk/openai-compatible",
      "options": {{"baseURL": {api}, "apiKey": {key}}},
      "models": {{{model}: {{"limit": {{"context": {context}, "output": {answer}}}}}}}
    }}
  }}
}}
"#,
                qualified_model = config_string(&format!("varve/{model}")),
                api = config_string(&api),
                key = config_string(key),
                model = config_string(model),
            ),
            Client::Openai => {
                let remark =
                    format!("Any OpenAI client: the model is {model}, with a context of {context} tokens");
                shell.remark(&remark)
                    + &shell.variables(&[("OPENAI_BASE_URL", &api), ("OPENAI_API_KEY", key)])
            }
        }
    }
}
