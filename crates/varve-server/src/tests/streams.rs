//! What each protocol makes of scripted answers.

use super::*;
use crate::protocols::{ChatCompletions, Completions, Messages, Responses};

const DONE: Finish = Finish::Stop(STOP);

fn script() -> String {
    format!("Hm 🌊.\n</think>\n\nWell.\n\n{}\n{}", xml_call("count", "1"), xml_call("count", "2"))
}

fn chat_with_tool(more: Value) -> Value {
    let tool = json!({"type": "function", "function": {"name": "count", "parameters": count_schema()}});
    merged(hello(json!({"tools": [tool], "stream_options": {"include_usage": true}})), more)
}

#[test]
fn chat_streams_what_its_plain_reply_holds_however_tags_are_split() {
    let bench = Bench::thinker();
    let tokenizer = &bench.served.tokenizer;
    for tokens in [tokenizer.encode(&script()), tokenizer.encode_text(&script())] {
        let answer = bench.answer_tokens::<ChatCompletions>(&chat_with_tool(json!({})), &tokens, DONE);
        let message = &answer.body["choices"][0]["message"];
        let usage = &answer.body["usage"];
        assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm 🌊.", "Well."]);
        assert_eq!(message["tool_calls"][1]["function"], json!({"name": "count", "arguments": "{\"n\":2}"}));
        assert_eq!(answer.streamed("/choices/0/delta/reasoning_content"), "Hm 🌊.");
        assert_eq!(answer.streamed("/choices/0/delta/content"), "Well.");
        assert_eq!(answer.streamed("/choices/0/delta/tool_calls/0/function/arguments"), r#"{"n":1}{"n":2}"#);
        assert_eq!(answer.streamed("/choices/0/finish_reason"), "tool_calls");
        assert_eq!(answer.events.last().unwrap()["usage"], *usage);
        assert_eq!(
            [&usage["completion_tokens"], &usage["prompt_tokens_details"]["cached_tokens"]],
            [tokens.len() + 1, CACHED]
        );
    }
}

#[test]
fn a_second_call_is_dropped_when_only_one_is_wanted() {
    let request = chat_with_tool(json!({"parallel_tool_calls": false}));
    let choice =
        Bench::thinker().answer::<ChatCompletions>(&request, &script(), Finish::Cancelled).body["choices"][0]
            .take();
    assert_eq!(choice["message"]["tool_calls"].as_array().unwrap().len(), 1);
    assert_eq!(choice["finish_reason"], "tool_calls");
}

#[test]
fn a_control_token_opens_a_list_of_calls_and_others_never_show() {
    let script = r#"A<|im_start|>.<|tool_call|>[{"name": "count", "arguments": {"n": 1}}]"#;
    let answer =
        Bench::new(BARE, "<|tool_call|>").answer::<ChatCompletions>(&chat_with_tool(json!({})), script, DONE);
    let message = &answer.body["choices"][0]["message"];
    assert_eq!(
        [&message["content"], &message["tool_calls"][0]["function"]["arguments"]],
        ["A.", "{\"n\": 1}"]
    );
}

#[test]
fn a_reply_cut_at_any_token_says_so_and_is_accepted_back() {
    let bench = Bench::thinker();
    let tokens = bench.served.tokenizer.encode(&script());
    for length in 1..tokens.len() {
        let mut request = chat_with_tool(json!({}));
        let choice = bench.answer_tokens::<ChatCompletions>(&request, &tokens[..length], Finish::Length).body
            ["choices"][0]
            .take();
        assert_eq!(choice["finish_reason"], "length");
        assert!("Well.\n\n".starts_with(choice["message"]["content"].as_str().unwrap()), "{choice}");
        request["messages"].as_array_mut().unwrap().push(choice["message"].clone());
        assert!(bench.prompt::<ChatCompletions>(&request).contains("<think>H"));
    }
}

#[test]
fn messages_has_blocks_in_order_and_leaves_cached_tokens_out() {
    let bench = Bench::thinker();
    let request = hello(
        json!({"thinking": {"type": "adaptive"}, "tools": [{"name": "count", "input_schema": count_schema()}]}),
    );
    let answer = bench.answer::<Messages>(&request, &script(), DONE);
    let block = "content_block_start content_block_delta content_block_stop ";
    assert_eq!(answer.order(), format!("message_start {}message_delta message_stop", block.repeat(4)));
    assert_eq!(answer.streamed("/content_block/type"), "thinkingtexttool_usetool_use");
    assert_eq!(answer.streamed("/delta/partial_json"), r#"{"n":1}{"n":2}"#);
    assert_eq!(answer.streamed("/delta/signature"), answer.body["content"][0]["signature"]);
    assert_eq!(answer.body["content"][3]["input"], json!({"n": 2}));
    assert_eq!(answer.body["stop_reason"], "tool_use");
    let prompt_tokens = bench.prepare::<Messages>(&request).unwrap().0.request.prompt.len();
    for usage in [&answer.body["usage"], &answer.events[0]["message"]["usage"]] {
        assert_eq!(
            [&usage["input_tokens"], &usage["cache_read_input_tokens"]],
            [prompt_tokens - CACHED, CACHED]
        );
    }
}

#[test]
fn a_stop_string_ends_the_text_but_not_the_reasoning() {
    let request = hello(json!({"thinking": {"type": "adaptive"}, "stop_sequences": ["b c", "a b!"]}));
    let answer = Bench::thinker().answer::<Messages>(&request, "b c</think>a b c d", Finish::Cancelled);
    assert_eq!([answer.streamed("/delta/thinking"), answer.streamed("/delta/text")], ["b c", "a "]);
    assert_eq!([&answer.body["stop_reason"], &answer.body["stop_sequence"]], ["stop_sequence", "b c"]);
    assert_eq!(answer.body["usage"]["output_tokens"], 9);
}

#[test]
fn responses_numbers_its_events_and_maps_namespaces_and_custom_tools_back() {
    let bench = Bench::thinker();
    let function = json!({"type": "function", "name": "count", "parameters": count_schema()});
    let tools = json!([{"type": "namespace", "name": "lab__", "tools": [function]}, {"type": "custom", "name": "note"}]);
    let note = xml_call("note", "a \"b\"").replace("=n>", "=input>");
    let script = format!("Hm.</think>Well.{}{note}", xml_call("lab__count", "1"));
    let answer = bench.answer::<Responses>(&hello(json!({"tools": tools})), &script, DONE);

    let item = |events: &str| format!("output_item.added {events} output_item.done");
    let part = |name: &str| item(&format!("content_part.added {name}.delta {name}.done content_part.done"));
    let call = |name: &str| item(&format!("{name}.delta {name}.done"));
    let items = [
        part("reasoning_text"),
        part("output_text"),
        call("function_call_arguments"),
        call("custom_tool_call_input"),
    ];
    assert_eq!(answer.order(), format!("created in_progress {} completed", items.join(" ")));
    assert!(answer.events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    assert_eq!(answer.events.last().unwrap()["response"], answer.body);
    let output = answer.body["output"].as_array().unwrap();
    assert_eq!(
        [&output[2]["namespace"], &output[2]["name"], &output[3]["input"]],
        ["lab__", "count", "a \"b\""]
    );

    let history = [&[json!({"role": "user", "content": "Hi"})], &output[..]].concat();
    let expected = r#"<think>Hm.</think>Well.<tool_call><function=lab__count>{"n": 1}<tool_call><function=note>{"input": "a \"b\""}<|im_end|>"#;
    assert!(bench.prompt::<Responses>(&json!({"input": history})).contains(expected));
}

#[test]
fn cut_reasoning_is_incomplete_and_comes_back_through_either_field() {
    let bench = Bench::thinker();
    let request =
        hello(json!({"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}));
    let answer = bench.answer::<Responses>(&request, "Let me", Finish::Length);
    assert!(
        answer
            .order()
            .ends_with("reasoning_summary_text.done reasoning_summary_part.done output_item.done incomplete")
    );
    assert_eq!(answer.body["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(answer.body["usage"]["output_tokens_details"]["reasoning_tokens"], 6);
    for field in ["summary", "encrypted_content"] {
        let item = json!({"type": "reasoning", field: answer.body["output"][0][field]});
        assert!(bench.prompt::<Responses>(&json!({"input": [item]})).contains("<think>Let me</think>"));
    }
}

#[test]
fn bytes_that_are_no_text_are_replaced_and_every_token_has_its_logprob() {
    let request = json!({"prompt": "Bytes:", "logprobs": 1});
    let answer = Bench::thinker().answer_tokens::<Completions>(
        &request,
        &[0xC3, 0xA9, 0xFF, 0x62, 0xE2],
        Finish::Length,
    );
    let choice = &answer.body["choices"][0];
    assert_eq!(choice["text"], "é\u{FFFD}b\u{FFFD}");
    assert_eq!(answer.streamed("/choices/0/text"), choice["text"]);
    assert_eq!(choice["logprobs"]["token_logprobs"], json!([-0.5, -0.5, -0.5, -0.5, -0.5]));
}
