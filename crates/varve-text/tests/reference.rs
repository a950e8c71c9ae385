//! Compares the tokenizer and the templates with what the Python libraries give.
//!
//! The tests in [`with_test_data`] need published templates and further oracle cases, which are not in the repository.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use varve_gguf::{Gguf, Metadata};
use varve_text::{Chat, ChatTemplate, Error, Tokenizer};

fn object(json: &str) -> Map<String, Value> {
    serde_json::from_str(json).unwrap()
}

fn chat(mut options: Map<String, Value>) -> Chat {
    let mut list =
        |name| options.remove(name).map_or(Vec::new(), |list| serde_json::from_value(list).unwrap());
    Chat { messages: list("messages"), tools: list("tools"), options }
}

fn render(source: &str) -> Result<String, Error> {
    ChatTemplate::parse(source)?.render(&Chat::default())
}

#[test]
fn snippets_render_as_in_jinja2() {
    for (source, expected) in object(include_str!("snippets.json")) {
        assert_eq!(render(&source).unwrap(), expected, "{source}");
    }
}

#[test]
fn oracle_chats_give_the_recorded_prompts_and_tokens() {
    check_oracle_chats(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/oracle/cases"));
}

fn check_oracle_chats(folder: &Path) {
    let cases: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!cases.is_empty(), "{} has no cases", folder.display());
    for case in cases {
        let record = object(&std::fs::read_to_string(case.join("case.json")).unwrap());
        let metadata = Gguf::read_metadata(case.join(record["model"].as_str().unwrap())).unwrap();
        let messages = record["chat"]["messages"].as_array().unwrap().clone();
        let prompt =
            ChatTemplate::load(&metadata).unwrap().render(&Chat { messages, ..Chat::default() }).unwrap();
        assert_eq!(prompt, record["chat"]["prompt"]);
        assert_eq!(
            Value::from(Tokenizer::load(&metadata).unwrap().encode_prompt(&prompt)),
            record["chat"]["tokens"]
        );
    }
}

#[test]
fn templates_have_the_extensions_of_transformers() {
    assert_eq!(render("a {%- generation %}\nb{% endgeneration -%} generation").unwrap(), "abgeneration");
    let date = render("{{ strftime_now('%B %d, %Y') }}").unwrap();
    assert!(jiff::civil::Date::strptime("%B %d, %Y", &date).unwrap().year() >= 2025, "{date}");

    let mut metadata = Metadata::default();
    assert!(matches!(ChatTemplate::load(&metadata), Err(Error::NoTemplate)));
    metadata.set("tokenizer.chat_template", "{{ bos_token }}|{{ eos_token }}");
    metadata.set("tokenizer.ggml.tokens", vec!["a", "</s>"]);
    metadata.set("tokenizer.ggml.eos_token_id", 1);
    assert_eq!(ChatTemplate::load(&metadata).unwrap().render(&Chat::default()).unwrap(), "|</s>");
}

#[test]
fn a_faulty_template_is_an_error() {
    let faulty = [
        "{% for m in messages %}{{ m.content",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ missing | tojson }}",
        "{{ strftime_now('%') }}",
    ];
    for source in faulty {
        assert!(matches!(render(source), Err(Error::Template(_))), "{source}");
    }
    assert!(
        matches!(render("{{ raise_exception('No.') }}"), Err(Error::Refused(message)) if message == "No.")
    );
}

mod with_test_data {
    use super::*;

    fn test_data() -> PathBuf {
        std::env::var_os("VARVE_TEST_DATA").expect("VARVE_TEST_DATA names the folder of test data").into()
    }

    #[test]
    #[ignore = "needs VARVE_TEST_DATA"]
    fn published_templates_render_as_in_jinja2() {
        let folder = test_data().join("templates");
        for (file, expected) in object(include_str!("expected.json")) {
            let template =
                ChatTemplate::parse(&std::fs::read_to_string(folder.join(&file)).unwrap()).unwrap();
            for (name, variables) in object(include_str!("conversations.json")) {
                let prompt = template.render(&chat(serde_json::from_value(variables).unwrap()));
                let outcome = match &prompt {
                    Ok(prompt) => Sha256::digest(prompt).iter().map(|byte| format!("{byte:02x}")).collect(),
                    Err(Error::Refused(message)) => format!("refused: {message}"),
                    Err(_) => "failed".to_owned(),
                };
                assert_eq!(outcome, expected[&name], "{file}, {name}: {prompt:?}");
            }
        }
    }

    #[test]
    #[ignore = "needs VARVE_TEST_DATA"]
    fn oracle_chats_give_the_recorded_prompts_and_tokens() {
        check_oracle_chats(&test_data().join("oracle/cases"));
    }
}
