//! An answer with reasoning and calls in XML or JSON, which must parse the same however it is cut.
//!
//! The input is a byte of switches, a byte for the style and the size of the cuts, the answer, and after a
//! zero byte the schema of the tool `f`.
#![no_main]

use libfuzzer_sys::fuzz_target;
use serde_json::Value;
use varve_fuzz::write_seeds;
use varve_text::AnswerDelta::{self, Arguments, Call, CallEnd, Reasoning, Text};
use varve_text::{AnswerOptions, AnswerParser, CallStyle, Tool};

const STYLES: [CallStyle; 3] = [CallStyle::Xml, CallStyle::Json, CallStyle::JsonList];
const SCHEMA: &str = r##"{"properties":{"s":{"type":"string"},"n":{"type":["integer","null"]},"b":{"type":"boolean"},
"e":{"anyOf":[{"enum":["a",1]},{"const":2}]},"r":{"allOf":[{"$ref":"#/$defs/l"}]}},"$defs":{"l":{"type":"array"}}}"##;
const ANSWERS: [(u8, &str); 6] = [
    (
        0,
        "<think>Hm.</think>\n<tool_call>\n<function=f>\n<parameter=s>\né\"\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        0,
        "<tool_call><function=f><parameter=n>1</parameter><parameter=b>True</parameter><parameter=r>[{}]</function>",
    ),
    (0, "<tool_call><function=free><parameter=input>a\\b</parameter></function></tool_call> So."),
    (1, r#"So. <tool_call>{"name": "f", "arguments": {"s": "]}\"", "r": [{}]}}</tool_call>"#),
    (1, r#"<tool_call>{"arguments": "{\"n\": 1}", "name": "f"}</tool_call></think>"#),
    (2, r#"<|tool_call|>[{"name": "free", "arguments": {"input": "\n\u0009\ud83c\udf0a"}}, {"name": "g"}]"#),
];

fn parse(shape: &AnswerOptions, answer: &[char], cut: usize, is_finished: bool) -> Vec<AnswerDelta> {
    let mut parser = AnswerParser::new(shape.clone());
    let mut pieces: Vec<_> =
        answer.chunks(cut).flat_map(|part| parser.push(&String::from_iter(part))).collect();
    pieces.extend(if is_finished { parser.finish() } else { parser.cut() });
    pieces.dedup_by(|later, earlier| match (earlier, later) {
        (Reasoning(sum), Reasoning(more)) | (Text(sum), Text(more)) | (Arguments(sum), Arguments(more)) => {
            sum.push_str(more);
            true
        }
        _ => false,
    });
    pieces
}

fn seeds() -> [Vec<u8>; 6] {
    ANSWERS.map(|(style, answer)| [&[0b11, style], answer.as_bytes(), &[0], SCHEMA.as_bytes()].concat())
}

fuzz_target!(init: write_seeds("tool_calls", seeds()), |data: &[u8]| {
    let Some((&[switches, form], text)) = data.split_first_chunk() else { return };
    let text = String::from_utf8_lossy(text);
    let (answer, schema) = text.split_once('\0').unwrap_or((&text, SCHEMA));
    let tool = Tool { name: "f".into(), parameters: schema.parse().unwrap_or_default(), ..Tool::default() };
    let [is_finished, may_think, starts_thinking, is_forced, calls_only_first, has_grammar] =
        std::array::from_fn(|bit| switches >> bit & 1 == 1);
    let style = STYLES[usize::from(form % 3)];
    let tools = vec![tool, Tool::free_text("free".into(), "".into())];
    let shape = AnswerOptions { continues_reply: false, starts_thinking, may_think, is_forced, calls_only_first, has_grammar, style, tools };

    let answer: Vec<char> = answer.chars().collect();
    let whole = parse(&shape, &answer, usize::MAX, is_finished);
    assert_eq!(parse(&shape, &answer, 1 + usize::from(form / 3), is_finished), whole);
    let mut rest = &whole[..];
    loop {
        rest = match rest {
            [] => break,
            [Call(_)] | [Call(_), Arguments(_)] => break,
            [Reasoning(_) | Text(_), rest @ ..] => rest,
            [Call(name), CallEnd, rest @ ..] | [Call(name), Arguments(_), CallEnd, rest @ ..] if name == "free" => rest,
            // A model's own JSON is passed on even if it is invalid, and it needs a brace.
            [Call(_), Arguments(json), CallEnd, rest @ ..]
                if answer.contains(&'{') || json.parse::<Value>().is_ok_and(|value| value.is_object()) => rest,
            _ => panic!("a call is malformed in {whole:?}"),
        }
    }
});
