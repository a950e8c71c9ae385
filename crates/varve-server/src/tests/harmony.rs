//! Prompts, answers and grammars in Harmony, the format of gpt-oss.

use super::constrained::with_tool;
use super::*;
use crate::protocols::ChatCompletions;

const CONTROLS: [&str; 7] =
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"];
const REASONING: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";

fn bench() -> Bench {
    Bench::with_controls(include_str!("harmony.jinja"), &CONTROLS)
}

fn counter(more: Value) -> Value {
    with_tool(json!({"name": "f", "parameters": count_schema()}), more)
}

fn choice(bench: &Bench, request: &Value, tokens: &[u32]) -> Value {
    bench.answer_tokens::<ChatCompletions>(request, tokens, Finish::Stop(STOP)).body["choices"][0].take()
}

fn choice_for(request: &Value, script: &str) -> Value {
    let bench = bench();
    choice(&bench, request, &bench.served.tokenizer.encode(script))
}

#[test]
fn channels_become_reasoning_and_reply_and_only_special_tokens_count() {
    let bench = bench();
    let tokenizer = &bench.served.tokenizer;
    let reply = "Write <|end|> or <tool_call>{} and </think>.";
    let tokens = [tokenizer.encode(&format!("{REASONING}{FINAL}")), tokenizer.encode_text(reply)].concat();
    let choice = choice(&bench, &counter(json!({"logprobs": true})), &tokens);
    assert_eq!(
        (&choice["message"]["reasoning_content"], &choice["message"]["content"]),
        (&json!("Hm."), &json!(reply))
    );
    let entries = choice["logprobs"]["content"].as_array().unwrap();
    assert_eq!(entries.iter().map(|entry| entry["token"].as_str().unwrap()).collect::<String>(), reply);
    assert_eq!(choice_for(&hello(json!({})), "No header.")["message"]["content"], "No header.");
}

#[test]
fn a_call_names_its_tool_before_or_after_its_channel() {
    let headers = [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary json",
        "<|channel|>commentary<|message|>Counting.<|end|><|start|>assistant<|channel|>analysis to=functions.f",
    ];
    for header in headers {
        for ending in ["", "<|end|>", "<|end|><|start|>functions.f to=assistant<|message|>Done."] {
            let choice = choice_for(
                &counter(json!({})),
                &format!(r#"{REASONING}{header}<|message|>{{"n": 3}}{ending}"#),
            );
            assert_eq!(choice["finish_reason"], "tool_calls", "{header}{ending}");
            assert_eq!(
                choice["message"]["tool_calls"][0]["function"],
                json!({"name": "f", "arguments": r#"{"n": 3}"#})
            );
            let text = choice["message"]["content"].as_str().unwrap_or_default();
            assert_eq!(text, if header.contains("Counting") { "Counting." } else { "" });
        }
    }
}

#[test]
fn a_call_that_is_unfinished_or_for_nobody_is_not_delivered() {
    let unfinished = r#" to=functions.f<|channel|>commentary<|message|>{"n": "#;
    assert_eq!(choice_for(&counter(json!({})), unfinished)["finish_reason"], "length");
    for (request, recipient) in
        [(counter(json!({})), "python"), (counter(json!({"tool_choice": "none"})), "functions.f")]
    {
        let script =
            format!(" to={recipient}<|channel|>commentary<|message|>{{}}<|end|><|start|>assistant{FINAL}No.");
        let message = &choice_for(&request, &script)["message"];
        assert_eq!((&message["content"], &message["tool_calls"]), (&json!("No."), &Value::Null));
    }
}

#[test]
fn each_past_call_is_followed_by_its_result() {
    let call = |id: &str, n: u32| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": format!("{{\"n\": {n}}}")}});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Both.", "tool_calls": [call("a", 1), call("b", 2)]},
        {"role": "tool", "tool_call_id": "b", "content": "Two"},
        {"role": "tool", "tool_call_id": "a", "content": "One"},
    ]);
    let prompt = bench()
        .prompt::<ChatCompletions>(&counter(json!({"messages": messages, "reasoning_effort": "xhigh"})));
    let turn = |n: u32, result: &str| {
        format!(
            "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{{\"n\": {n}}}<|call|>\
             <|start|>tool<|message|>{result}<|end|>"
        )
    };
    let expected = format!(
        "<|start|>system<|message|>Reasoning: high f<|end|><|start|>user<|message|>Hi<|end|>\
         <|start|>assistant<|channel|>analysis<|message|>Hm.\n\nBoth.<|end|>{}{}<|start|>assistant",
        turn(1, "One"),
        turn(2, "Two"),
    );
    assert_eq!(prompt, expected);
}

#[test]
fn the_prompt_passes_the_reasoning_by_if_that_is_off_or_the_reply_has_begun() {
    let prompt = bench().prompt::<ChatCompletions>(&hello(json!({"reasoning_effort": "none"})));
    assert!(
        prompt.contains("Reasoning: low") && prompt.ends_with("analysis<|message|><|end|><|start|>assistant")
    );
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Send it"}]);
    let request = json!({"messages": messages, "continue_final_message": true});
    assert!(bench().prompt::<ChatCompletions>(&request).ends_with(&format!("assistant{FINAL}Send it")));
    assert_eq!(choice_for(&request, " to=me")["message"]["content"], " to=me");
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
                let message = choice(&bench, &request, &bench.babble(&request, seed))["message"].take();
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
    let request = with_tool(json!({"name": "f", "parameters": count_schema(), "strict": true}), json!({}));
    for header in
        ["<|channel|>commentary to=functions.f <|constrain|>json", " to=functions.f<|channel|>commentary"]
    {
        let permits =
            |arguments: &str| bench.permits(&request, &format!("{REASONING}{header}<|message|>{arguments}"));
        assert!(permits(r#"{"n": 3}"#) && !permits(r#"{"n": true}"#), "{header}");
    }
    let request = hello(json!({"reasoning_budget_tokens": 3}));
    let again = "<|channel|>analysis<|message|>";
    assert!(bench.permits(&request, &format!("{REASONING}{again}<|end|><|start|>assistant{FINAL}So.")));
    assert!(!bench.permits(&request, &format!("{REASONING}{again}<|end|><|start|>assistant{again}")));
    assert!(!bench.permits(&request, &format!("{again}Hmm.<|end|><|start|>assistant{FINAL}So.")));
}
