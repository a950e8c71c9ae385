//! The settings that point a client at the server, for `varve connect` and the web page alike.

use serde_json::{Value, json};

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
    fn variables(self, pairs: &[(&str, &str)]) -> String {
        let line = |(name, value): &(&str, &str)| match self {
            Shell::PowerShell => format!("$env:{name} = '{}'\n", value.replace('\'', "''")),
            Shell::Posix => format!("export {name}='{}'\n", value.replace('\'', r"'\''")),
        };
        pairs.iter().map(line).collect()
    }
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
        let (api, answer) = (format!("{url}/v1"), (context / 4).min(32_000));
        // The name is the server's text, and a line break in it would end a comment.
        let model = &model.replace(char::is_control, " ");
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
                format!("# Claude Code: run these, then `claude`\n{}", shell.variables(&pairs))
            }
            Client::Codex => {
                let [model, api] = [model, &api].map(|text| Value::from(text.as_str()));
                format!(
                    "# Codex: put this at the top of ~/.codex/config.toml, and run: {}\
                     model = {model}\nmodel_provider = \"varve\"\nmodel_context_window = {context}\n\
                     model_auto_compact_token_limit = {}\n\
                     model_providers.varve = {{ name = \"varve\", base_url = {api}, wire_api = \"responses\", \
                     env_key = \"VARVE_API_KEY\" }}\n",
                    shell.variables(&[("VARVE_API_KEY", key)]),
                    context - answer,
                )
            }
            Client::Opencode => {
                let provider = json!({
                    "npm": "@ai-sdk/openai-compatible",
                    "options": {"baseURL": api, "apiKey": key},
                    "models": {model: {"limit": {"context": context, "output": answer}}},
                });
                let settings = json!({"model": format!("varve/{model}"), "provider": {"varve": provider}});
                format!("// OpenCode: save this as opencode.jsonc\n{settings:#}\n")
            }
            Client::Openai => {
                let pairs = shell.variables(&[("OPENAI_BASE_URL", &api), ("OPENAI_API_KEY", key)]);
                format!(
                    "# Any OpenAI client: the model is {model}, with a context of {context} tokens\n{pairs}"
                )
            }
        }
    }
}
