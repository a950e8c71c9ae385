//! What earlier turns may hold, and tools that come and go.

use super::requests::refusal;
use super::*;
use crate::protocols::{ChatCompletions, Messages, Responses};

fn turn(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

/// The prompt of `later` from where it leaves the messages of `earlier`, which it must start with.
fn continuation<P: Protocol>(bench: &Bench, earlier: &Value, later: &Value) -> String {
    let earlier = bench.prompt::<P>(earlier);
    let shared = earlier.rsplit_once("<|im_start|>").unwrap().0;
    bench.prompt::<P>(later).strip_prefix(shared).expect("the prefix stays").to_owned()
}

#[test]
fn what_the_model_cannot_read_is_refused_only_in_the_instructions_and_the_question() {
    let bench = Bench::thinker();
    let result = json!({"type": "tool_result", "tool_use_id": "c", "content": "Read."});
    for (kind, note) in [("document", "[document left out"), ("image", "[image left out")] {
        let part = json!({"type": kind, "source": {"type": "base64", "data": "JVBERg=="}});
        let asked = turn("user", json!([part]));
        for messages in [
            json!([asked, turn("assistant", "No."), turn("user", "Next.")]),
            json!([asked, turn("user", "Next.")]),
            json!([turn("user", json!([result, part]))]),
            json!([turn("user", "First."), turn("system", json!([part])), turn("user", "Next.")]),
            json!([turn("user", "First."), turn("system", json!([part]))]),
        ] {
            assert!(bench.prompt::<Messages>(&json!({"messages": messages})).contains(note), "{messages}");
        }
        for messages in [
            json!([asked, turn("system", "Late.")]),
            json!([asked, turn("system", json!([part]))]),
            json!([asked, turn("assistant", "It says")]),
            json!([turn("system", json!([part])), turn("user", "First.")]),
        ] {
            assert_eq!(
                refusal::<Messages>(&bench, &json!({"messages": messages})).param.unwrap(),
                "messages[0].content[0]"
            );
        }
    }
    let turns = json!([
        turn("user", json!([{"type": "input_file"}])),
        turn("assistant", "No."),
        turn("user", "Next.")
    ]);
    assert!(bench.prompt::<ChatCompletions>(&json!({"messages": turns})).contains("[input_file left out"));
    assert!(bench.prompt::<Responses>(&json!({"input": turns})).contains("[input_file left out"));
}

#[test]
fn a_document_of_blocks_is_read() {
    let blocks = json!([{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]);
    let document =
        json!({"type": "document", "title": "T", "source": {"type": "content", "content": blocks}});
    let prompt = Bench::thinker().prompt::<Messages>(&json!({"messages": [turn("user", json!([document]))]}));
    assert!(prompt.contains("user\nT\nOne.\nTwo.<"), "{prompt}");
}

#[test]
fn reasoning_that_comes_back_in_the_content_is_reasoning() {
    let bench = Bench::thinker();
    let prompt = |answer: Value| {
        bench.prompt::<ChatCompletions>(&json!({"messages": [answer, turn("user", "Next.")]}))
    };
    let apart = merged(turn("assistant", "Yes."), json!({"reasoning_content": "A `</think>`."}));
    assert_eq!(prompt(turn("assistant", "<think>\nA `</think>`.\n</think>\n\nYes.")), prompt(apart));
}

#[test]
fn thinking_can_be_turned_off_by_its_type_in_every_api() {
    let bench = Bench::thinker();
    for (kind, ending) in
        [("disabled", "</think>\n"), ("between_tools", "</think>\n"), ("enabled", "<think>\n")]
    {
        let body = hello(json!({"thinking": {"type": kind}, "reasoning_effort": "low"}));
        let prompts = [
            bench.prompt::<ChatCompletions>(&body),
            bench.prompt::<Responses>(&body),
            bench.prompt::<Messages>(&body),
        ];
        assert!(prompts.iter().all(|prompt| prompt.ends_with(ending)), "{prompts:?}");
    }
}

#[test]
fn messages_describes_a_late_tool_once_and_where_it_came() {
    let bench = Bench::thinker();
    let late = json!({"name": "count", "description": "LATE", "input_schema": count_schema(), "defer_loading": true});
    let start = json!({"tools": [{"name": "find"}], "messages": [turn("user", "Hi")]});
    let later = |turns: &[&Value]| json!({"tools": [{"name": "find"}, late], "messages": Value::from_iter([&start["messages"][0]].iter().chain(turns).map(|&turn| turn.clone()))});
    let change = |kind: &str, tool: Value| turn("system", json!([{"type": kind, "tool": tool}]));
    let reference = json!({"type": "tool_reference", "name": "count"});
    let found = turn(
        "user",
        json!([{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "count"}]}]),
    );
    let added = change("tool_addition", reference.clone());
    let defined = change("tool_addition", json!({"type": "tool_definition", "definition": late}));
    assert_eq!(bench.prompt::<Messages>(&later(&[])), bench.prompt::<Messages>(&start));
    for event in [&found, &added, &defined] {
        assert_eq!(
            continuation::<Messages>(&bench, &start, &later(&[event, event])).matches("LATE").count(),
            1
        );
    }
    let answer = bench.answer::<Messages>(&later(&[&found]), &xml_call("count", "1"), Finish::Stop(STOP));
    assert_eq!(answer.body["content"][0]["input"], json!({"n": 1}));

    let removed = later(&[&added, &change("tool_removal", reference)]);
    assert!(
        continuation::<Messages>(&bench, &later(&[&added]), &removed)
            .contains("count is no longer available")
    );
    let forced = merged(removed, json!({"tool_choice": {"type": "tool", "name": "count"}}));
    assert_eq!(refusal::<Messages>(&bench, &forced).param.unwrap(), "tool_choice");

    let hosted_search = hello(json!({"tools": [{"type": "tool_search_tool_regex_20251119"}, late]}));
    assert!(bench.prompt::<Messages>(&hosted_search).contains("LATE"));
}

#[test]
fn responses_runs_a_search_through_the_client_and_follows_changes_of_tools() {
    let bench = Bench::thinker();
    let function = json!({"type": "function", "name": "count", "description": "LATE", "defer_loading": true});
    let late = json!({"type": "namespace", "name": "lab", "tools": [function]});
    let search = json!({"type": "tool_search", "execution": "client", "parameters": count_schema()});
    let request = |items: &[&Value]| {
        let input: Value = [&turn("user", "Hi")].iter().chain(items).map(|&item| item.clone()).collect();
        json!({"tools": [search, late], "input": input, "reasoning": {"effort": "none"}})
    };
    assert!(!bench.prompt::<Responses>(&request(&[])).contains("LATE"));
    assert!(bench.prompt::<Responses>(&hello(json!({"tools": [late]}))).contains("LATE"));

    let answer = bench.answer::<Responses>(&request(&[]), &xml_call("tool_search", "1"), Finish::Stop(STOP));
    assert_eq!(answer.order(), "created in_progress output_item.added output_item.done completed");
    let call = &answer.body["output"][0];
    assert_eq!(
        [&call["type"], &call["execution"], &call["arguments"]],
        [&json!("tool_search_call"), &json!("client"), &json!({"n": 1})]
    );

    let found = json!({"type": "tool_search_output", "call_id": call["call_id"], "execution": "client", "tools": [late]});
    let ending = continuation::<Responses>(&bench, &request(&[]), &request(&[call, &found]));
    assert!(ending.contains("<function=tool_search>") && ending.contains("LATE"), "{ending}");
    let answer = bench.answer::<Responses>(
        &request(&[call, &found]),
        &xml_call("lab__count", "1"),
        Finish::Stop(STOP),
    );
    assert_eq!([&answer.body["output"][0]["namespace"], &answer.body["output"][0]["name"]], ["lab", "count"]);

    let update = |tools: Value| json!({"type": "configuration_update", "tools": tools});
    let other = json!([{"type": "custom", "name": "note"}]);
    for (item, told) in [
        (json!({"type": "additional_tools", "tools": other}), "\"name\": \"note\""),
        (update(json!({"add": other})), "\"name\": \"note\""),
        (update(json!({"remove": [{"type": "namespace", "name": "lab"}]})), "lab__count is no longer"),
        (update(json!({"replace": [{"reference": {"type": "tool_search"}}]})), "lab__count is no longer"),
    ] {
        let ending =
            continuation::<Responses>(&bench, &request(&[call, &found]), &request(&[call, &found, &item]));
        assert!(ending.contains(told) && !ending.contains("tool_search"), "{ending}");
    }
}

#[test]
fn a_request_that_only_a_hosted_tool_can_meet_is_refused() {
    let bench = Bench::thinker();
    let hosted = json!({"type": "web_search"});
    let only = hello(json!({"tools": [hosted]}));
    let allowed = json!({"type": "allowed_tools", "mode": "auto", "tools": [hosted]});
    let refusals = [
        (refusal::<ChatCompletions>(&bench, &only), "tools[0]"),
        (refusal::<Responses>(&bench, &only), "tools[0]"),
        (refusal::<Messages>(&bench, &only), "tools[0]"),
        (refusal::<Messages>(&bench, &hello(json!({"mcp_servers": [{}]}))), "mcp_servers[0]"),
        (refusal::<ChatCompletions>(&bench, &hello(json!({"web_search_options": {}}))), "web_search_options"),
        (
            refusal::<Responses>(
                &bench,
                &hello(json!({"tools": [hosted, {"name": "f"}], "tool_choice": allowed})),
            ),
            "tool_choice.tools",
        ),
    ];
    for (error, field) in refusals {
        assert_eq!(error.param.unwrap(), field);
    }
    assert!(bench.prepare::<Responses>(&merged(only, json!({"tool_choice": "none"}))).is_ok());
}

#[test]
fn truncation_keeps_the_instructions_and_the_task_and_seldom_moves_its_cut() {
    let bench = Bench::thinker();
    let request = |turns: usize, truncation: &str| {
        let tool_turn = |number: usize| {
            let output = format!("result {number}: {}", "x".repeat(300));
            [
                json!({"type": "function_call", "name": "f"}),
                json!({"type": "function_call_output", "output": output}),
            ]
        };
        let input: Value =
            [turn("user", "The task.")].into_iter().chain((0..turns).flat_map(tool_turn)).collect();
        json!({"instructions": "Rules.", "input": input, "truncation": truncation})
    };
    assert_eq!(refusal::<Responses>(&bench, &request(20, "disabled")).code, Some("context_length_exceeded"));
    let mut starts = Vec::new();
    for turns in 20..34 {
        let prompt = bench.prompt::<Responses>(&request(turns, "auto"));
        assert!(
            prompt.contains("Rules.<|im_end|>\n<|im_start|>user\nThe task.<|im_end|>\n<|im_start|>assistant"),
            "{prompt}"
        );
        assert!(prompt.contains(&format!("result {}:", turns - 1)), "{prompt}");
        starts.push(prompt[..prompt.find(": x").unwrap()].to_owned());
    }
    starts.dedup();
    assert_eq!(starts.len(), 3);
    let one_message = json!({"input": "x".repeat(5000), "truncation": "auto"});
    assert_eq!(refusal::<Responses>(&bench, &one_message).code, Some("context_length_exceeded"));
}
