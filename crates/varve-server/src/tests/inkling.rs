//! Prompts, answers and grammars in the format of Inkling.

use super::constrained::with_tool;
use super::*;
use crate::protocols::ChatCompletions;

const CONTROLS: [&str; 8] = [
    "<|message_system|>",
    "<|message_user|>",
    "<|message_tool|>",
    "<|message_model|>",
    "<|content_thinking|>",
    "<|content_text|>",
    "<|content_invoke_tool_json|>",
    "<|end_message|>",
];
const REASONING: &str = "<|content_thinking|>Hm.<|end_message|><|message_model|>";

fn bench() -> Bench {
    Bench::with_controls(include_str!("inkling.jinja"), &CONTROLS)
}

fn counter(more: Value) -> Value {
    with_tool(json!({"name": "f", "parameters": count_schema(), "strict": true}), more)
}

fn call(arguments: &str) -> String {
    format!(r#"f<|content_invoke_tool_json|>{{"name":"f","args":{arguments}}}<|end_message|>"#)
}

fn message(bench: &Bench, request: &Value, tokens: &[u32]) -> Value {
    bench.answer_tokens::<ChatCompletions>(request, tokens, Finish::Stop(STOP)).body["choices"][0]["message"]
        .take()
}

#[test]
fn messages_become_reasoning_reply_and_calls_and_only_special_tokens_count() {
    let bench = bench();
    let tokenizer = &bench.served.tokenizer;
    let reply = "Write <|end_message|> or <tool_call>{} and </think>.";
    let calls = [call(r#"{"n":3}"#), call(r#"{"n":4}"#)].join("<|message_model|>");
    let tokens = [
        tokenizer.encode(&format!("{REASONING}<|content_text|>")),
        tokenizer.encode_text(reply),
        tokenizer.encode(&format!("<|end_message|><|message_model|>{calls}")),
    ];
    let whole = message(&bench, &counter(json!({})), &tokens.concat());
    assert_eq!((&whole["reasoning_content"], &whole["content"]), (&json!("Hm."), &json!(reply)));
    let called: Vec<_> =
        whole["tool_calls"].as_array().unwrap().iter().map(|call| call["function"].clone()).collect();
    assert_eq!(called, [r#"{"n":3}"#, r#"{"n":4}"#].map(|json| json!({"name": "f", "arguments": json})));

    assert_eq!(message(&bench, &hello(json!({})), &tokens.concat())["tool_calls"], Value::Null);
    for plain in ["No header.", "None"] {
        assert_eq!(message(&bench, &hello(json!({})), &tokenizer.encode(plain))["content"], plain);
    }
}

#[test]
fn a_call_s_marker_without_a_call_ends_the_answer_as_unfinished() {
    let bench = bench();
    for rest in ["", "é", "<|end_message|>", r#"{"args":{}}<|end_message|>"#] {
        let script = format!("<|content_text|>So.<|message_model|>f<|content_invoke_tool_json|>{rest}");
        let answer = bench.answer::<ChatCompletions>(&counter(json!({})), &script, Finish::Stop(STOP));
        let choice = &answer.body["choices"][0];
        assert_eq!(
            (&choice["finish_reason"], &choice["message"]["content"]),
            (&json!("length"), &json!("So."))
        );
    }
}

#[test]
fn the_prompt_starts_the_model_s_message() {
    let prompt = |request| bench().prompt::<ChatCompletions>(&request);
    assert!(prompt(hello(json!({}))).ends_with("<|end_message|><|message_model|>"));
    assert!(prompt(hello(json!({"reasoning_effort": "none"}))).contains("Effort: none"));
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]);
    let begun = prompt(json!({"messages": messages, "continue_final_message": true}));
    assert!(begun.ends_with("Hi<|end_message|><|message_model|><|content_text|>So"), "{begun}");
}

#[test]
fn any_path_through_a_grammar_gives_a_call_or_a_reply_that_fits() {
    let bench = bench();
    let schema = json!({"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": false});
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
    for thinking in [json!({"reasoning_budget_tokens": 3}), json!({"reasoning_effort": "none"})] {
        let call = with_tool(json!({"name": "f", "parameters": schema}), json!({"tool_choice": "required"}));
        let reply = hello(json!({"response_format": format}));
        for (request, pointer) in [(call, "/tool_calls/0/function/arguments"), (reply, "/content")] {
            let request = merged(request, thinking.clone());
            for seed in 0..8 {
                let message = message(&bench, &request, &bench.babble(&request, seed));
                let json =
                    message.pointer(pointer).and_then(Value::as_str).unwrap_or_else(|| panic!("{message}"));
                assert!(json.parse::<Value>().unwrap()["on"].is_boolean(), "{message}");
            }
        }
    }
}

#[test]
fn a_strict_tool_is_held_to_its_schema_and_a_spent_budget_leads_to_the_reply() {
    let bench = bench();
    let permits = |arguments| bench.permits(&counter(json!({})), &format!("{REASONING}{}", call(arguments)));
    assert!(permits(r#"{"n":3}"#) && !permits(r#"{"n":true}"#));
    let request = hello(json!({"reasoning_budget_tokens": 3}));
    let again = format!("{REASONING}<|content_thinking|><|end_message|><|message_model|>");
    assert!(bench.permits(&request, &format!("{again}<|content_text|>So.")));
    assert!(!bench.permits(&request, &format!("{again}<|content_thinking|>")));
}
