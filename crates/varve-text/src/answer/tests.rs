//! Scripted answers, each fed whole, cut in two at every position, and letter by letter.

mod untidy;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use super::AnswerDelta::{Arguments, Call, CallEnd, Reasoning, Text};
use super::*;

fn tools() -> Vec<Tool> {
    let parameters = json!({
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "flag": {"type": "boolean"},
            "list": {"type": "array"},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "either": {"type": ["integer", "string"]},
            "level": {"anyOf": [{"enum": ["top"]}, {"type": "integer"}]},
            "code": {"$ref": "#/$defs/code"},
            "point": {"allOf": [{"$ref": "#/$defs/point"}], "description": "Where."},
            "cycle": {"$ref": "#/properties/cycle"},
        },
        "$defs": {"code": {"type": "string"}, "point": {"properties": {"x": {}}}},
    });
    let strings = json!({"properties": {"file": {"type": "string"}, "words": {"type": "string"}}});
    vec![
        Tool { name: "f".into(), parameters, ..Tool::default() },
        Tool { name: "save".into(), parameters: strings, ..Tool::default() },
        Tool::free_text("patch".into(), String::new()),
    ]
}

fn options(style: CallStyle, starts_thinking: bool) -> AnswerOptions {
    AnswerOptions { starts_thinking, style, tools: tools(), ..AnswerOptions::default() }
}

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })
}

fn joined(deltas: impl IntoIterator<Item = AnswerDelta>) -> Vec<AnswerDelta> {
    let mut whole: Vec<AnswerDelta> = Vec::new();
    for delta in deltas {
        match (whole.last_mut(), delta) {
            (Some(Reasoning(sum)), Reasoning(more))
            | (Some(Text(sum)), Text(more))
            | (Some(Arguments(sum)), Arguments(more)) => *sum += &more,
            (_, delta) => whole.push(delta),
        }
    }
    whole
}

/// The pieces of `answer`, which must be the same however it is cut.
fn parse(
    options: &AnswerOptions,
    answer: &str,
    end: fn(&mut AnswerParser) -> Vec<AnswerDelta>,
) -> Vec<AnswerDelta> {
    let feed = |parts: Vec<&str>| {
        let mut parser = AnswerParser::new(options.clone());
        let deltas: Vec<_> = parts.into_iter().flat_map(|part| parser.push(part)).collect();
        joined(deltas.into_iter().chain(end(&mut parser)))
    };
    let whole = feed(vec![answer]);
    for (at, _) in answer.char_indices() {
        assert_eq!(feed(vec![&answer[..at], &answer[at..]]), whole, "{answer:?} cut at {at}");
    }
    assert_eq!(feed(answer.split_inclusive(|_| true).collect()), whole, "{answer:?} letter by letter");
    whole
}

fn finished(options: &AnswerOptions, answer: &str) -> Vec<AnswerDelta> {
    parse(options, answer, AnswerParser::finish)
}

fn call(name: &str, arguments: &str) -> Vec<AnswerDelta> {
    vec![Call(name.into()), Arguments(arguments.into()), CallEnd]
}

fn xml(name: &str, parameters: &[(&str, &str)]) -> String {
    let element = |(key, value): &(&str, &str)| format!("<parameter={key}>\n{value}\n</parameter>\n");
    let elements: String = parameters.iter().map(element).collect();
    format!("<tool_call>\n<function={name}>\n{elements}</function>\n</tool_call>")
}

fn xml_argument(key: &str, text: &str) -> Value {
    let deltas = finished(&options(CallStyle::Xml, false), &xml("f", &[(key, text)]));
    let [Call(_), Arguments(json), CallEnd] = &deltas[..] else { panic!("{deltas:?}") };
    serde_json::from_str::<Value>(json).unwrap()[key].take()
}

#[test]
fn reasoning_and_text_come_apart_without_their_frame() {
    let expected = [Reasoning("Hm, é <b>.".into()), Text("Yes `</think>`.\n".into())];
    assert_eq!(
        finished(&options(CallStyle::Xml, true), "Hm, é <b>.\n</think>\n\nYes `</think>`.\n"),
        expected
    );
    let may_think = AnswerOptions { may_think: true, ..AnswerOptions::default() };
    assert_eq!(finished(&may_think, "<think>\nHm, é <b>.\n</think>\n\nYes `</think>`.\n"), expected);
    assert_eq!(finished(&may_think, " <thin"), [Text(" <thin".into())]);
}

#[test]
fn reasoning_that_never_closes_stays_reasoning() {
    for end in [AnswerParser::cut, AnswerParser::finish] {
        assert_eq!(parse(&options(CallStyle::Xml, true), "So </thi", end), [Reasoning("So </thi".into())]);
    }
}

#[test]
fn xml_calls_follow_text_and_each_other() {
    let answer = format!("Look.\n\n{}\n{}", xml("f", &[("text", "a"), ("count", "2")]), xml("g", &[]));
    let expected = [vec![Text("Look.".into())], call("f", r#"{"text":"a","count":2}"#), call("g", "{}")];
    assert_eq!(finished(&options(CallStyle::Xml, false), &answer), expected.concat());
}

#[test]
fn xml_arguments_take_their_types_from_the_schema() {
    let cases = [
        ("text", "007", json!("007")),
        ("text", "{\"a\": 1}", json!("{\"a\": 1}")),
        ("code", "12", json!("12")),
        ("count", "12", json!(12)),
        ("count", "a dozen", json!("a dozen")),
        ("count", "[1]", json!("[1]")),
        ("flag", "True", json!(true)),
        ("list", "[1, \"b\"]", json!([1, "b"])),
        ("list", "[1, ", json!("[1, ")),
        ("maybe", "null", json!(null)),
        ("maybe", "nullable", json!("nullable")),
        ("either", "12", json!("12")),
        ("level", "12", json!(12)),
        ("point", "{\"x\": 1}", json!({"x": 1})),
        ("list", "['a', (1, None), {k: True},]", json!(["a", [1, null], {"k": true}])),
        ("list", "[\"a\nb\", 'it\\'s \"\\d\" \\xe9 True,]']", json!(["a\nb", "it's \"\\d\" é True,]"])),
        ("point", "{'x': 1e3}", json!({"x": 1e3})),
        ("unknown", "['a']", json!("['a']")),
        ("cycle", "1", json!("1")),
        ("unknown", "1.5", json!(1.5)),
    ];
    for (key, text, expected) in cases {
        assert_eq!(xml_argument(key, text), expected, "{key}");
    }
}

#[test]
fn a_value_loses_only_its_frame_and_may_hold_tags() {
    let values = [
        "",
        "\n",
        "  a\n\n",
        "\n\t\"é\\",
        "a\n</parameter>\nb",
        "</function> </tool",
        "</tool_call></think>",
        "END = \"</parameter>\"\nprint(END)",
        "x = '</parameter></function></tool_call>'",
        "It ends with </parameter>",
        "Use <parameter=count> here.",
        "</li>\n</ul>\n</div>",
        "<text>\na\n</text>",
        "</function>",
        "</function>\n<function name=\"b\">\n</param>",
        "<parameter name=\"a\">1</parameter>\n<parameter name=\"count\">2</parameter>",
        "<parameter name=\"a\">\n1\n</parameter>",
        "  <parameter name=\"a\">",
        "#include <functional>\nvector<parameter>\n",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        &xml("f", &[("text", "a"), ("count", "1")]),
        &format!("```\n{}\n```\n{}\nSo.", xml("g", &[]), xml("f", &[("flag", "true")])),
    ];
    for value in values {
        assert_eq!(xml_argument("text", value), value);
    }
}

#[test]
fn long_strings_stream_before_their_call_ends() {
    let starts = [
        (CallStyle::Xml, "<tool_call>\n<function=f>\n<parameter=maybe>\nfn main", r#"{"maybe":"fn main"#),
        (CallStyle::JsonList, r#"<|tool_call|>[{"name": "f", "arguments": {"text": "fn"#, r#"{"text": "fn"#),
    ];
    for (style, start, arguments) in starts {
        let expected = [Call("f".into()), Arguments(arguments.into())];
        assert_eq!(joined(AnswerParser::new(options(style, false)).push(start)), expected);
        assert_eq!(parse(&options(style, false), start, AnswerParser::cut), expected);
        assert_eq!(finished(&options(style, false), start), expected);
    }
}

#[test]
fn a_call_inside_open_reasoning_is_a_call() {
    let expected = [vec![Reasoning("Hm.".into())], call("f", "{}")].concat();
    for ending in ["", "\n</think>\n"] {
        assert_eq!(
            finished(&options(CallStyle::Xml, true), &format!("Hm.\n{}{ending}", xml("f", &[]))),
            expected
        );
    }
}

#[test]
fn an_opener_with_no_call_after_it_is_talk() {
    for style in [CallStyle::Xml, CallStyle::Json] {
        let expected = [Reasoning("Use <tool_call> tags".into()), Text("A <tool_call>".into())];
        assert_eq!(finished(&options(style, true), "Use <tool_call> tags</think>A <tool_call>"), expected);
    }
    let answer = xml("f", &[]);
    assert_eq!(finished(&AnswerOptions::default(), &answer), [Text(answer.clone())]);
    let json_reply = AnswerOptions { calls_only_first: true, ..options(CallStyle::Xml, false) };
    assert_eq!(finished(&json_reply, &format!("\"{answer}\"")), [Text(format!("\"{answer}\""))]);
    assert_eq!(finished(&json_reply, &answer), call("f", "{}"));
}

#[test]
fn a_forced_call_that_is_cut_anywhere_leaves_no_markup_as_text() {
    let forced = AnswerOptions { is_forced: true, ..options(CallStyle::Xml, false) };
    let answer = xml("f", &[]).repeat(2);
    for length in 0..answer.len() {
        let deltas = parse(&forced, &answer[..length], AnswerParser::cut);
        assert!(!deltas.iter().any(|delta| matches!(delta, Text(_))), "{deltas:?}");
    }
}

#[test]
fn json_calls_come_alone_or_in_a_list_with_keys_in_any_order() {
    let list = r#"<|tool_call|>[{"name": "f", "arguments": {"text": "]}\"", "list": [{}]}}, {"arguments": {}, "name": "g"}, {"name": "h"}]"#;
    let expected = [call("f", r#"{"text": "]}\"", "list": [{}]}"#), call("g", "{}"), call("h", "{}")];
    assert_eq!(finished(&options(CallStyle::JsonList, false), list), expected.concat());
    let single = "<tool_call>\n{\"name\": \"f\", \"arguments\": \"{\\\"count\\\": 1}\"}\n</tool_call>\nDone.";
    let expected = [call("f", r#"{"count": 1}"#), vec![Text("Done.".into())]];
    assert_eq!(finished(&options(CallStyle::Json, false), single), expected.concat());
}

#[test]
fn of_arguments_that_come_twice_the_first_count() {
    for more in [r#", "parameters": {"b": 2}"#, r#", "arguments": "{}""#, r#" {"b": 2}"#, r#" "{}""#] {
        let answer = format!(r#"<tool_call>{{"name": "f", "arguments": {{"a": 1}}{more}}}"#);
        assert_eq!(finished(&options(CallStyle::Json, false), &answer), call("f", r#"{"a": 1}"#));
    }
}

#[test]
fn a_free_text_tool_gets_bare_text() {
    let input = "*** \"a\"\\\n\t🌊";
    assert_eq!(
        finished(&options(CallStyle::Xml, false), &xml("patch", &[("input", input)])),
        call("patch", input)
    );
    let json = r#"<tool_call>{"name": "patch", "arguments": {"input": "*** \"a\"\\\n\u0009\ud83c\udf0a"}}"#;
    assert_eq!(finished(&options(CallStyle::Json, false), json), call("patch", input));
}

#[test]
fn any_jumble_of_tags_parses_the_same_however_it_is_cut() {
    let words = "<tool_call>|</tool_call>|<function=f>|</function>|<parameter=count>|<parameter=text>|</parameter>|\
                 <parameter=list|<parameter>|</parameter|</text>|<flag>|</think>|```|`|\n|\n| |é|1|<|'|\\{|\\}|\\[|\\]|\"|\\\\|,|\
                 \"name\":\"f\"|\"arguments\":";
    let starts = r#"(<tool_call><function=f><parameter=text>\n?|<function=f>|<tool_call>\[\{"name":"f",|)"#;
    let answers = proptest::string::string_regex(&format!("{starts}({words}){{0,12}}")).unwrap();
    let outcome =
        runner(256).run(&(answers, any::<[bool; 3]>()), |(answer, [thinks, is_xml, has_grammar])| {
            let style = if is_xml { CallStyle::Xml } else { CallStyle::Json };
            let options = AnswerOptions { has_grammar, ..options(style, thinks) };
            parse(&options, &answer, AnswerParser::cut);
            for deltas in finished(&options, &answer).windows(2).filter(|_| !answer.contains("name")) {
                if let [Arguments(json), CallEnd] = deltas {
                    prop_assert!(serde_json::from_str::<Value>(json).is_ok(), "{json}");
                }
            }
            Ok(())
        });
    outcome.unwrap();
}

#[test]
fn stop_strings_match_across_pieces_and_never_show() {
    let text = "aé-ab-abc-d";
    for (at, _) in text.char_indices() {
        let mut stops = StopStrings::new(vec![String::new(), "-abc-d".into(), "abc".into(), "é!".into()]);
        let (mut shown, mut stop) = stops.push(&text[..at]);
        if stop.is_none() {
            let rest = stops.push(&text[at..]);
            shown = shown + &rest.0;
            stop = rest.1;
        }
        assert_eq!((shown.as_str(), stop.as_deref()), ("aé-ab-", Some("abc")));
    }
    let mut stops = StopStrings::new(vec!["abc".into()]);
    assert_eq!((stops.push("xab"), stops.flush()), (("x".into(), None), "ab".into()));
}
