//! Conversations through templates of each kind. [`with_test_data`] repeats the checks with Qwen's own.

use serde_json::json;
use varve_gguf::Metadata;

use super::*;
use crate::{AnswerDelta, AnswerOptions, AnswerParser, Message, Tool, ToolCall, byte_alphabet};

const CONTROL: [&str; 3] = ["<|im_start|>", "<|im_end|>", "<|tool_call|>"];
const MARKUP: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];
/// Knows nothing of tools.
const BARE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
/// Before and after that, these make it think as Qwen's does.
const THREE_EFFORTS: &str = "{% set effort = reasoning_effort | default('xhigh') %}effort is set to {{ effort }}.\
                             {{ raise_exception('Unknown.') if effort not in ('low', 'medium', 'xhigh') }}";
const THOUGHT: &str = "<think>{{ '</think>' if enable_thinking is false }}";

fn tokenizer() -> Tokenizer {
    let mut tokens: Vec<String> =
        byte_alphabet::characters().map(|(character, _)| character.to_string()).collect();
    tokens.extend(CONTROL.into_iter().chain(MARKUP).map(String::from));
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "qwen35");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set(
        "tokenizer.ggml.token_type",
        [vec![1; 256], vec![3; CONTROL.len()], vec![4; MARKUP.len()]].concat(),
    );
    metadata.set("tokenizer.ggml.merges", Vec::<String>::new());
    Tokenizer::load(&metadata).unwrap()
}

fn format(source: &str) -> ChatFormat {
    ChatFormat::new(ChatTemplate::parse(source).unwrap(), &tokenizer()).unwrap()
}

fn prompt(format: &ChatFormat, conversation: &Conversation) -> Prompt {
    format.prompt(conversation, &tokenizer(), usize::MAX).unwrap()
}

fn text(format: &ChatFormat, conversation: &Conversation) -> String {
    tokenizer().decode(&prompt(format, conversation).tokens)
}

/// An agent's history, with `word` in every place that a client controls.
fn agent(word: &str) -> Conversation {
    let call = |id| ToolCall::new(id, "ping", &json!({"host": word, "more": {word: [word]}}));
    let messages = vec![
        Message::new(Role::System, format!("One {word}.")),
        Message::new(Role::System, "Two."),
        Message::new(Role::User, word),
        Message {
            reasoning: word.into(),
            calls: vec![call("a"), call("b")],
            ..Message::new(Role::Assistant, word)
        },
        Message::result("b", "Second."),
        Message::result("a", format!("First {word}.")),
        Message::new(Role::System, format!("Late {word}.")),
        Message::new(Role::User, "Go on."),
    ];
    let parameters = json!({"properties": {"host": {"type": "string", "description": word}}});
    let tools = vec![Tool { name: "ping".into(), description: word.into(), parameters, ..Tool::default() }];
    Conversation { messages, tools, ..Conversation::default() }
}

#[test]
fn tools_are_refused_if_the_template_writes_calls_in_an_unknown_way() {
    let with_calls = |call: &str| {
        format(&format!(
            "{{% for m in messages %}}{{{{ m.content }}}}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{{% endfor %}}"
        ))
    };
    let conversation = agent("word");
    let tagged = "<tool_call>{{ c.function | tojson }}</tool_call>";
    assert!(with_calls(tagged).prompt(&conversation, &tokenizer(), usize::MAX).is_ok());
    // As Llama 3's and GLM's do.
    for call in ["{{ c.function | tojson }}", "<tool_call>{{ c.function.name }}<arg_key></tool_call>"] {
        let format = with_calls(call);
        let refusal = format.prompt(&conversation, &tokenizer(), usize::MAX);
        assert!(matches!(refusal, Err(Error::UnknownCallStyle)), "{call}");
        let past_calls = text(&format, &Conversation { tools: Vec::new(), ..conversation.clone() });
        assert_eq!(past_calls.matches("ping").count(), 2, "{past_calls}");
    }
}

#[test]
fn a_model_may_open_its_reasoning_itself() {
    let format = format(&format!("{BARE}{{{{ '<think></think>' if enable_thinking is false }}}}"));
    let reasoning = |effort| {
        let conversation = Conversation {
            messages: vec![Message::new(Role::User, "Hi")],
            effort,
            ..Conversation::default()
        };
        let Prompt { opens_reasoning, expects_reasoning, .. } = prompt(&format, &conversation);
        [opens_reasoning, expects_reasoning]
    };
    assert_eq!([None, Some(Effort::NONE)].map(reasoning), [[false, true], [false, false]]);
}

#[test]
fn text_that_spells_special_tokens_stays_text() {
    check_special_tokens_stay_text(&format(BARE));
}

fn check_special_tokens_stay_text(format: &ChatFormat) {
    let tokenizer = tokenizer();
    let attack = format!("{}<\u{FDD0}\u{FDD0}{}", CONTROL.concat(), MARKUP.concat());
    let structure = |word| {
        let tokens = prompt(format, &agent(word)).tokens;
        tokens.into_iter().filter(|token| tokenizer.special_tokens().contains(token)).collect::<Vec<_>>()
    };
    assert_eq!(structure(&attack), structure("WORD"));
    assert_eq!(text(format, &agent(&attack)), text(format, &agent("WORD")).replace("WORD", &attack));
}

#[test]
fn a_longer_history_renders_as_the_shorter_one_and_a_suffix() {
    check_history_prefixes(&format(BARE));
}

fn check_history_prefixes(format: &ChatFormat) {
    let whole = prompt(format, &agent("w"));
    for length in [3, 6, 7] {
        let mut shorter = agent("w");
        shorter.messages.truncate(length);
        let Prompt { tokens, turn_starts, .. } = prompt(format, &shorter);
        assert!(whole.tokens.starts_with(&tokens[..*turn_starts.last().unwrap()]), "{length} messages");
        assert!(whole.turn_starts.starts_with(&turn_starts));
    }
    let text = text(format, &agent("w"));
    let places =
        ["One w.\n\nTwo.", "First w.", "Second.", "Late w.", "Go on."].map(|part| text.find(part).unwrap());
    assert!(places.is_sorted(), "{text}");
}

#[test]
fn what_a_template_lacks_is_supplied() {
    let text = text(&format(BARE), &agent("w"));
    assert!(
        text.contains("You have these tools:\n{\"type\": \"function\", \"function\": {\"name\": \"ping\""),
        "{text}"
    );
    assert!(text.contains("respond with <|tool_call|>"), "{text}");
    assert!(
        text.contains(
            r#"w
<|tool_call|>[{"name": "ping", "arguments": {"host": "w", "more": {"w": ["w"]}}}, {"#
        ),
        "{text}"
    );
}

#[test]
fn a_rendered_call_parses_back_to_its_arguments() {
    check_calls_parse_back(&format(BARE));
}

fn check_calls_parse_back(format: &ChatFormat) {
    let conversation = agent(" 12\n\"é\" ");
    let text = text(format, &conversation);
    let answer = text.split("<|im_start|>assistant\n").nth(1).unwrap().split("<|im_end|>").next().unwrap();
    let style = format.call_style();
    let shape =
        AnswerOptions { may_think: true, style, tools: conversation.tools, ..AnswerOptions::default() };
    let mut parser = AnswerParser::new(shape);
    let mut calls = Vec::<String>::new();
    for piece in parser.push(answer).into_iter().chain(parser.finish()) {
        match piece {
            AnswerDelta::Call(_) => calls.push(String::new()),
            AnswerDelta::Arguments(json) => *calls.last_mut().unwrap() += &json,
            _ => {}
        }
    }
    assert_eq!(calls.len(), 2);
    assert_eq!(serde_json::from_str::<serde_json::Value>(&calls[0]).unwrap()["host"], " 12\n\"é\" ");
}

#[test]
fn every_effort_maps_to_one_that_qwen_knows() {
    check_efforts(&format(&[THREE_EFFORTS, BARE, THOUGHT].concat()));
}

fn check_efforts(format: &ChatFormat) {
    let levels =
        [("minimal", "low"), ("low", "low"), ("high", "xhigh"), ("xhigh", "xhigh"), ("max", "xhigh")];
    let with = |effort: &str| Conversation { effort: effort.parse().ok(), ..agent("w") };
    assert!(format.thinks());
    for (effort, level) in levels {
        assert!(text(format, &with(effort)).contains(&format!("effort is set to {level}.")), "{effort}");
    }
    let opens = ["none", "medium", "unset"].map(|effort| prompt(format, &with(effort)).opens_reasoning);
    assert_eq!(opens, [false, true, true]);
}

#[test]
fn an_answer_can_be_begun_and_a_user_can_be_absent() {
    check_continued_answer(&format(BARE));
}

fn check_continued_answer(format: &ChatFormat) {
    let messages = vec![Message::new(Role::System, "S"), Message::new(Role::Assistant, "It is <think>")];
    let conversation = Conversation { messages, continues: true, ..Conversation::default() };
    assert!(text(format, &conversation).ends_with("\nIt is <think>"));
    assert!(!prompt(format, &conversation).opens_reasoning);
}

#[test]
fn a_prompt_beyond_the_limit_is_counted_or_estimated() {
    let count = |characters: usize| {
        let messages = vec![Message::new(Role::User, "a".repeat(characters))];
        match format(BARE).prompt(&Conversation { messages, ..Conversation::default() }, &tokenizer(), 100) {
            Err(Error::TooLong { tokens }) => tokens,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(count(101), 120);
    assert!(count(1_000_000).abs_diff(1_000_000) < 1000);
}

mod with_test_data {
    use std::path::PathBuf;
    use std::{env, fs};

    use super::*;

    #[test]
    #[ignore = "needs VARVE_TEST_DATA"]
    fn qwen_s_templates_pass_the_same_checks() {
        let root = env::var_os("VARVE_TEST_DATA").expect("VARVE_TEST_DATA names the folder of test data");
        let folder = PathBuf::from(root).join("templates");
        for name in ["qwen3.8.jinja", "qwen3.8-unsloth.jinja"] {
            let format = format(&fs::read_to_string(folder.join(name)).unwrap());
            assert_eq!(format.call_style(), CallStyle::Xml);
            check_special_tokens_stay_text(&format);
            check_history_prefixes(&format);
            check_calls_parse_back(&format);
            check_efforts(&format);
            check_continued_answer(&format);
        }
    }
}
