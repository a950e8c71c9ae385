//! What the constraint allows.

use varve_engine::Constraint;

use super::*;
use crate::protocols::ChatCompletions;

impl Bench {
    pub(super) fn constraint(&self, request: &Value) -> Box<dyn Constraint> {
        self.prepare::<ChatCompletions>(request).unwrap().0.request.constraint.unwrap()
    }

    pub(super) fn allowed(&self, constraint: &mut dyn Constraint) -> Vec<u32> {
        let mask = constraint.mask().unwrap();
        let is_allowed =
            |&token: &u32| mask.is_none_or(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 1);
        (0..self.served.model.program.vocabulary() as u32).filter(is_allowed).collect()
    }

    /// Whether the model may write `script` and stop.
    pub(super) fn permits(&self, request: &Value, script: &str) -> bool {
        let mut constraint = self.constraint(request);
        let mut tokens = self.served.tokenizer.encode(script).into_iter().chain([STOP]);
        tokens.all(|token| {
            self.allowed(&mut *constraint).contains(&token)
                && if token == STOP {
                    constraint.replace_stop(token).is_none()
                } else {
                    constraint.accept(token).is_ok()
                }
        })
    }

    /// The tokens of a model that stops as soon as it may, and else takes any allowed token.
    pub(super) fn babble(&self, request: &Value, seed: u64) -> Vec<u32> {
        let mut constraint = self.constraint(request);
        let mut tokens = Vec::new();
        let mut state = seed;
        loop {
            if self.allowed(&mut *constraint).contains(&STOP) && constraint.replace_stop(STOP).is_none() {
                return tokens;
            }
            let allowed = self.allowed(&mut *constraint);
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            tokens.push(allowed[(state >> 33) as usize % allowed.len()]);
            constraint.accept(tokens[tokens.len() - 1]).unwrap();
        }
    }
}

pub(super) fn with_tool(function: Value, more: Value) -> Value {
    merged(hello(json!({"tools": [{"type": "function", "function": function}]})), more)
}

#[test]
fn any_path_through_a_forced_call_gives_arguments_that_fit() {
    let parameters = json!({
        "properties": {
            "mode": {"anyOf": [{"enum": ["1", "up"]}, {"type": "null"}]},
            "id": {"type": "string", "pattern": "^\\d{2}$"},
            "word": {"type": "string", "minLength": 1, "maxLength": 3},
            "at": {"$ref": "#/$defs/at"},
            "extra": {"type": "boolean"},
        },
        "required": ["mode", "id", "word", "at"],
        "additionalProperties": false,
        "$defs": {"at": {"type": "array", "items": {"$ref": "#/properties/extra"}, "minItems": 1, "maxItems": 2}},
    });
    let more = json!({"tool_choice": "required", "reasoning_budget_tokens": 3});
    let request = with_tool(json!({"name": "f", "parameters": parameters}), more);
    for bench in [Bench::thinker(), Bench::new(BARE, "<|pad|>"), Bench::new(BARE, "<|tool_call|>")] {
        for seed in 0..8 {
            let tokens = bench.babble(&request, seed);
            let choice =
                bench.answer_tokens::<ChatCompletions>(&request, &tokens, Finish::Stop(STOP)).body["choices"]
                    [0]
                .take();
            assert_eq!(choice["finish_reason"], "tool_calls", "{}", bench.served.tokenizer.decode(&tokens));
            let call = &choice["message"]["tool_calls"][0]["function"];
            let arguments: Value = serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
            assert!([json!("1"), json!("up"), json!(null)].contains(&arguments["mode"]), "{arguments}");
            assert!(arguments["id"].as_str().unwrap().parse::<u8>().is_ok(), "{arguments}");
            assert!((1..=3).contains(&arguments["word"].as_str().unwrap().chars().count()), "{arguments}");
            assert!(arguments["at"][0].is_boolean(), "{arguments}");
        }
    }
}

#[test]
fn a_schema_starts_after_the_thinking_and_cannot_be_left_out() {
    let bench = Bench::thinker();
    let request =
        hello(json!({"response_format": {"type": "json_schema", "json_schema": {"schema": count_schema()}}}));
    let scripts =
        ["Any {\n</think>\n\n{\"n\": 1}", "</think>{\"n\":1}", "Hm.", "</think>", "</think>{\"n\": \"1\"}"];
    assert_eq!(scripts.map(|script| bench.permits(&request, script)), [true, true, false, false, false]);
    let json_mode = hello(json!({"response_format": {"type": "json_object"}, "reasoning_effort": "none"}));
    assert_eq!(["{\"a\": [1]}", "[1]"].map(|script| bench.permits(&json_mode, script)), [true, false]);
}

#[test]
fn keywords_that_rule_nothing_out_are_passed_over() {
    let values = json!({"anyOf": [{"type": "string", "format": "path"}, {"const": {"format": "own"}}]});
    let schema =
        json!({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": values});
    let bench = Bench::thinker();
    let request = hello(json!({"json_schema": schema, "reasoning_effort": "none"}));
    let scripts = [r#"{"a": "b", "c": {"format":"own"}}"#, r#"{"a": {}}"#];
    assert_eq!(scripts.map(|script| bench.permits(&request, script)), [true, false]);
}

#[test]
fn a_budget_closes_the_reasoning_but_never_cuts_into_a_call() {
    let bench = Bench::thinker();
    let request = with_tool(json!({"name": "count"}), json!({"reasoning_budget_tokens": 3}));
    let in_thought = format!("a{}", xml_call("count", "1"));
    let scripts = ["abc\n</think>Long answer.", "a</think>Long answer.", &in_thought, "abcd</think>"];
    assert_eq!(scripts.map(|script| bench.permits(&request, script)), [true, true, true, false]);
}

#[test]
fn a_strict_tool_is_held_to_its_schema_once_the_model_calls_it() {
    let bench = Bench::thinker();
    let request =
        with_tool(json!({"name": "count", "parameters": count_schema(), "strict": true}), json!({}));
    let scripts =
        ["No call.".to_owned(), xml_call("count", "1"), xml_call("count", "x"), xml_call("other", "1")];
    assert_eq!(
        scripts.map(|script| bench.permits(&request, &format!("</think>So.{script}"))),
        [true, true, false, false]
    );
}

#[test]
fn a_quoted_or_drafted_call_does_not_commit_the_model_to_one() {
    let bench = Bench::thinker();
    let request =
        with_tool(json!({"name": "count", "parameters": count_schema(), "strict": true}), json!({}));
    let call = xml_call("count", "1");
    let scripts = [
        "`<tool_call>` is a tag.</think>```\n<tool_call>\n```".to_owned(),
        format!("Maybe\n{call}\nbut no.\n</think>\n\n{call}\n{call}"),
        format!("Maybe\n{call}\n</think>\n\n{}", xml_call("count", "x")),
        format!("</think>{call}\n{}", xml_call("count", "x")),
    ];
    assert_eq!(scripts.map(|script| bench.permits(&request, &script)), [true, true, false, false]);
    let forced = merged(request, json!({"tool_choice": "required"}));
    assert!(bench.permits(&forced, &format!("It is `</think>`.\n</think>\n\n{call}")));
}

fn call_of_f(arguments: &[(&str, &str)]) -> String {
    let parameter = |(name, text): &(&str, &str)| format!("<parameter={name}>\n{text}\n</parameter>\n");
    format!(
        "<tool_call>\n<function=f>\n{}</function>\n</tool_call>",
        String::from_iter(arguments.iter().map(parameter))
    )
}

#[test]
fn a_string_may_hold_a_document_with_parameter_elements_that_are_not_indented() {
    let bench = Bench::thinker();
    let parameters =
        json!({"properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["a", "b"]});
    let more = json!({"tool_choice": "required", "reasoning_effort": "none"});
    let request = with_tool(json!({"name": "f", "parameters": parameters}), more);
    for text in [
        "<config>\n<parameter name=\"x\">\n1\n</parameter>\n<parameter name=\"y\">\n2</parameter>\n</config>",
        "<parameter>\n<parameter>\n</parameter>\n</parameter>",
        "<parameter name=\"never closed\">",
    ] {
        let script = call_of_f(&[("a", text), ("b", text)]);
        assert!(bench.permits(&request, &script), "{text}");
        let answer = bench.answer::<ChatCompletions>(&request, &script, Finish::Stop(STOP));
        assert_eq!(
            answer.streamed("/choices/0/delta/tool_calls/0/function/arguments"),
            json!({"a": text, "b": text}).to_string()
        );
        for wrong in [&[("a", text)][..], &[("a", text), ("c", "1"), ("b", "1")]] {
            assert!(!bench.permits(&request, &call_of_f(wrong)), "{wrong:?}");
        }
    }

    // After any other string, a model that would end the call too early is led to the missing parameter.
    let mut constraint = bench.constraint(&request);
    for token in
        bench.served.tokenizer.encode("<tool_call>\n<function=f>\n<parameter=a>\n<b>\n</parameter>\n<")
    {
        constraint.accept(token).unwrap();
    }
    assert_eq!(bench.allowed(&mut *constraint), bench.served.tokenizer.encode("p"));
}

#[test]
fn a_string_with_a_pattern_or_bounds_holds_nothing_at_which_the_parser_would_end_it() {
    let bench = Bench::thinker();
    let request = |schema: &Value| {
        let parameters = json!({"properties": {"a": merged(json!({"type": "string"}), schema.clone())}});
        let more = json!({"tool_choice": "required", "reasoning_effort": "none"});
        with_tool(json!({"name": "f", "parameters": parameters, "strict": true}), more)
    };
    let schemas = [
        json!({"minLength": 5}),
        json!({"minLength": 5, "maxLength": 10_000}),
        json!({"pattern": "x$"}),
        json!({"pattern": "^[^y]+x$", "maxLength": 500}),
    ];
    for request in schemas.iter().map(request) {
        for text in ["abc</parameter>\n<b>x", "a\n</parameter>\n<b>x", "abcdex</parameter>"] {
            assert!(!bench.permits(&request, &call_of_f(&[("a", text)])), "{request} {text}");
        }
        let text = "a</parameter>\nb\n<b>a</parameter>\n<b>\n </parameter>\n<b>x";
        let script = call_of_f(&[("a", text)]);
        assert!(bench.permits(&request, &script), "{request}");
        let answer = bench.answer::<ChatCompletions>(&request, &script, Finish::Stop(STOP));
        let arguments = answer.streamed("/choices/0/delta/tool_calls/0/function/arguments");
        assert_eq!(arguments, json!({"a": text}).to_string());
    }
    let long = request(&json!({"minLength": 1000}));
    assert!(!bench.permits(&long, &call_of_f(&[("a", "Short.")])));
}

#[test]
fn a_grammar_takes_arguments_in_any_order_and_strings_that_quote_tags() {
    let bench = Bench::thinker();
    let properties = json!({"a": {"type": "string"}, "b": {"type": "string"}, "c": {"type": "integer"}});
    let parameters = json!({"properties": properties, "required": ["b", "a"], "additionalProperties": {"type": "boolean"}});
    let more = json!({"tool_choice": "required", "reasoning_effort": "none"});
    let request = with_tool(json!({"name": "f", "parameters": parameters}), more);
    let text = "END = \"</parameter>\"\n</parameter>\nb\n<parameter name=\"c\">1</parameter>\n</config>\n\
                <a>\n  <parameter>\n    1\n \t</parameter>\n</a>\n  </parameter>\n</function>\n ";
    let mixed = call_of_f(&[("c", "3"), ("b", text), ("d", "true"), ("a", "")]);
    assert!(bench.permits(&request, &mixed));
    let answer = bench.answer::<ChatCompletions>(&request, &mixed, Finish::Stop(STOP));
    assert_eq!(
        answer.streamed("/choices/0/delta/tool_calls/0/function/arguments"),
        json!({"c": 3, "b": text, "d": true, "a": ""}).to_string()
    );
    for wrong in
        [&[("a", "1")][..], &[("a", "1"), ("b", "1"), ("a", "1")], &[("a", "1"), ("b", "1"), ("c", "true")]]
    {
        assert!(!bench.permits(&request, &call_of_f(wrong)), "{wrong:?}");
    }
}

#[test]
fn arguments_in_json_may_come_in_any_order() {
    let bench = Bench::new(BARE, "<|tool_call|>");
    let permits = |parameters: &Value, arguments: &str| {
        let function = json!({"name": "f", "parameters": parameters, "strict": true});
        let script = format!(r#"<|tool_call|>[{{"name": "f", "arguments": {arguments}}}]"#);
        bench.permits(&with_tool(function, json!({"tool_choice": "required"})), &script)
    };
    let properties = json!({"a": {"type": "integer"}, "b": {"$ref": "#/$defs/b"}, "c\"": {"type": "number"}});
    let open = json!({"properties": properties, "required": ["b"], "$defs": {"b": {"type": "string"}}});
    let closed = merged(open.clone(), json!({"additionalProperties": false}));
    for right in [r#"{"b": "x", "a": 12}"#, r#"{"c\"":1.5,"b":"","a":1}"#, r#"{"b": "x"}"#] {
        assert!(permits(&open, right) && permits(&closed, right), "{right}");
    }
    let further = r#"{"ab": [1], "b": "x", "d": null, "a": 1}"#;
    assert_eq!([&open, &closed].map(|schema| permits(schema, further)), [true, false]);
    for wrong in [
        "{}",
        r#"{"a": 1}"#,
        r#"{"b": "x", "a": "1"}"#,
        r#"{"b": "x", "\u0061": "1"}"#,
        r#"{"b": "x", "b": "x"}"#,
        r#"{"b": "x",}"#,
        r#"{, "b": "x"}"#,
    ] {
        assert!(!permits(&open, wrong), "{wrong}");
    }
    assert!(permits(&json!({"properties": {"a": {}, "b": {}}}), "{}"));

    // What cannot be said of single members is still enforced, in the schema's order.
    let bounded = json!({"properties": {"a": {}, "b": {}}, "required": ["a", "b"], "maxProperties": 2});
    let arguments = [r#"{"a": 1, "b": 2}"#, r#"{"a": 1, "b": 2, "c": 3}"#];
    assert_eq!(arguments.map(|arguments| permits(&bounded, arguments)), [true, false]);
    let barred = json!({"properties": {"a": false, "b": {}}});
    assert_eq!([r#"{"b": 1}"#, r#"{"a": 1}"#].map(|arguments| permits(&barred, arguments)), [true, false]);
}

#[test]
fn no_call_gets_past_the_grammar_under_another_opener() {
    let bench = Bench::new(BARE, "<|tool_call|>");
    let finish = |is_strict: bool| {
        let request =
            with_tool(json!({"name": "count", "parameters": count_schema(), "strict": is_strict}), json!({}));
        let script = r#"<tool_call>[{"name": "other"}]"#;
        bench
            .answer::<ChatCompletions>(&request, script, Finish::Stop(STOP))
            .streamed("/choices/0/finish_reason")
    };
    assert_eq!([finish(false), finish(true)], ["tool_calls", "stop"]);
}

#[test]
fn a_schema_that_cannot_be_compiled_loosens_a_plain_tool_and_refuses_a_strict_one() {
    let bench = Bench::thinker();
    let parameters = json!({"properties": {"n": {"type": "string", "pattern": "^(?!a)"}}, "required": ["n"]});
    let request = |is_strict: bool| {
        let more = json!({"tool_choice": "required", "reasoning_effort": "none"});
        with_tool(json!({"name": "f", "parameters": parameters, "strict": is_strict}), more)
    };
    let scripts = [xml_call("f", "b\n<c>"), xml_call("f", "b").replace("=n>", "=m>"), "Text.".to_owned()];
    assert_eq!(scripts.map(|script| bench.permits(&request(false), &script)), [true, false, false]);
    assert_eq!(bench.prepare::<ChatCompletions>(&request(true)).err().unwrap().param.unwrap(), "tools");
}

#[test]
fn the_longest_chain_of_references_does_not_overflow_the_stack() {
    let link =
        |index: usize| (index.to_string(), json!({"$ref": format!("#/$defs/{}", index + 1), "minimum": 0}));
    let mut definitions: serde_json::Map<_, _> = (0..4990).map(link).collect();
    definitions.insert("4990".to_owned(), json!({"type": "integer"}));
    let request = hello(json!({"json_schema": {"$ref": "#/$defs/0", "$defs": definitions}}));
    assert!(
        Bench::thinker().prepare::<ChatCompletions>(&request).err().is_none_or(|error| error.status == 400)
    );
}

#[test]
fn a_grammar_grows_with_the_schema_and_not_with_its_square() {
    let mut properties = json!({});
    let mut definitions = json!({});
    for number in 0..300 {
        let name = format!("p{number}");
        properties[&name] = json!({"$ref": format!("#/$defs/{name}")});
        // A property may be named like a keyword, and a pointer may have escapes.
        let inner = if number == 0 { "#/$defs/a%20b" } else { "#/$defs/seven" };
        definitions[name] = json!({"properties": {"enum": {"$ref": inner}}, "description": "x".repeat(50)});
    }
    definitions["a b"] = json!({"const": 6});
    definitions["seven"] = json!({"const": 7});
    let parameters = json!({"properties": properties, "$defs": definitions});
    let bench = Bench::thinker();
    bench.served.set_context(usize::MAX);
    let function = json!({"name": "f", "parameters": parameters, "strict": true});
    let request = with_tool(function, json!({"tool_choice": "required", "reasoning_effort": "none"}));
    let permits = |(name, value): (&str, u32)| {
        bench.permits(&request, &xml_call("f", &format!("{{\"enum\": {value}}}")).replace("=n>", name))
    };
    assert_eq!([("=p0>", 6), ("=p299>", 7), ("=p299>", 6)].map(permits), [true, true, false]);
}

#[test]
fn many_optional_properties_work_to_the_end_or_are_refused_before_the_stream() {
    let bench = Bench::thinker();
    let request = |count: usize| {
        let properties: Value =
            (0..count).map(|number| (format!("p{number}"), json!({"type": "integer"}))).collect();
        hello(
            json!({"json_schema": {"type": "object", "properties": properties}, "reasoning_effort": "none"}),
        )
    };
    assert!(bench.permits(&request(600), r#"{"p0": 1, "p599": 2}"#));
    let error = bench.prepare::<ChatCompletions>(&request(2500)).err().unwrap();
    assert!(error.status == 400 && error.message.contains("fewer optional properties"), "{error:?}");
}

#[test]
fn the_url_of_a_reference_is_not_quoted() {
    let request = hello(json!({"json_schema": {"$ref": "https://me:SECRET@schemas.invalid/a?SECRET"}}));
    let message = Bench::thinker().prepare::<ChatCompletions>(&request).err().unwrap().message;
    assert!(message.contains("(a URL)") && !message.contains("SECRET"), "{message}");
}
