//! An answer with reasoning and calls in any chat format, which must parse the same however it is cut.
//!
//! The input is a byte of switches, a byte for the style and the size of the cuts, the answer, and after a
//! zero byte the schema of the tool `f`. In a format with messages, the bytes 1 to 5 are the special tokens.
#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use serde_json::Value;
use varve_fuzz::chat_formats::{HARMONY, INKLING};
use varve_fuzz::{shrunk, write_seeds};
use varve_model::testing::Blueprint;
use varve_text::AnswerDelta::{self, Arguments, Call, CallEnd, Reasoning, Text};
use varve_text::{AnswerOptions, AnswerParser, CallStyle, Tokenizer, Tool};

const STYLES: [CallStyle; 5] =
    [CallStyle::Xml, CallStyle::Json, CallStyle::JsonList, CallStyle::Harmony, CallStyle::Inkling];
const SCHEMA: &str = r##"{"properties":{"s":{"type":"string"},"n":{"type":["integer","null"]},"b":{"type":"boolean"},
"e":{"anyOf":[{"enum":["a",1]},{"const":2}]},"r":{"allOf":[{"$ref":"#/$defs/l"}]}},"$defs":{"l":{"type":"array"}}}"##;
const ANSWERS: [(u8, &str); 10] = [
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
    (
        3,
        "\x02analysis\x04Hm.\x05\x01assistant\x02commentary to=functions.f \x03json\x04{\"s\": \"\x05\"}\x05\x01functions.f to=assistant\x04",
    ),
    (3, " to=functions.free\x02commentary\x04{'input': 'a'} So.\x05\x01assistant\x02final\x04 Yes. "),
    (4, "\x02Hm.\x05\x01\x03Yes.\x05\x01f\x04{\"name\":\"f\",\"args\":{\"n\":1}}\x05"),
    (4, "No header. \x01free\x04{\"name\":\"free\",\"args\":{\"input\":\"\x05\"}"),
];

/// For Harmony and for Inkling, a tokenizer and the special tokens of an answer.
static MARKERS: LazyLock<[(Tokenizer, Vec<u32>); 2]> = LazyLock::new(|| {
    [HARMONY, INKLING].map(|format| {
        let mut metadata = shrunk(Blueprint::llama()).file().metadata;
        format.apply(&mut metadata);
        let tokenizer = Tokenizer::load(&metadata).unwrap();
        let tokens =
            format.controls[..5].iter().map(|marker| tokenizer.special_token(marker).unwrap()).collect();
        (tokenizer, tokens)
    })
});

fn parse(shape: &AnswerOptions, answer: &[char], cut: usize, is_finished: bool) -> Vec<AnswerDelta> {
    let (tokenizer, markers) = &MARKERS[usize::from(shape.style == CallStyle::Inkling)];
    let marker =
        |letter: char| markers.get((letter as usize).wrapping_sub(1)).filter(|_| shape.style.has_messages());
    let mut parser = AnswerParser::new(shape.clone());
    let mut pushed = String::new();
    let mut pieces = Vec::new();
    // Log-probabilities are matched to the reply by these offsets.
    let mut keep = |deltas: Vec<AnswerDelta>, parser: &AnswerParser, pushed: &str| {
        let texts: Vec<_> = deltas
            .iter()
            .filter_map(|delta| if let Text(text) = delta { Some(text) } else { None })
            .collect();
        assert_eq!(texts.len(), parser.text_offsets().len());
        assert!(
            texts.iter().zip(parser.text_offsets()).all(|(text, &at)| pushed[at..].starts_with(*text)),
            "{texts:?}"
        );
        pieces.extend(deltas);
    };
    let runs = answer.chunk_by(|&a, &b| marker(a).or(marker(b)).is_none());
    for part in runs.flat_map(|run| run.chunks(cut)) {
        let token = marker(part[0]).copied();
        let deltas = token.and_then(|token| parser.push_marker(tokenizer, token)).unwrap_or_else(|| {
            let text = token.map_or_else(|| String::from_iter(part), |token| tokenizer.decode(&[token]));
            pushed += &text;
            parser.push(&text)
        });
        keep(deltas, &parser, &pushed);
    }
    keep(if is_finished { parser.finish() } else { parser.cut() }, &parser, &pushed);
    pieces.dedup_by(|later, earlier| match (earlier, later) {
        (Reasoning(sum), Reasoning(more)) | (Text(sum), Text(more)) | (Arguments(sum), Arguments(more)) => {
            sum.push_str(more);
            true
        }
        _ => false,
    });
    pieces
}

fn seeds() -> [Vec<u8>; ANSWERS.len()] {
    ANSWERS.map(|(style, answer)| [&[0b11, style], answer.as_bytes(), &[0], SCHEMA.as_bytes()].concat())
}

fuzz_target!(init: write_seeds("tool_calls", seeds()), |data: &[u8]| {
    let Some((&[switches, form], text)) = data.split_first_chunk() else { return };
    let text = String::from_utf8_lossy(text);
    let (answer, schema) = text.split_once('\0').unwrap_or((&text, SCHEMA));
    let tool = Tool { name: "f".into(), parameters: schema.parse().unwrap_or_default(), ..Tool::default() };
    let [is_finished, may_think, starts_thinking, is_forced, calls_only_first, has_grammar, continues_reply] =
        std::array::from_fn(|bit| switches >> bit & 1 == 1);
    let style = STYLES[usize::from(form % 5)];
    let tools = vec![tool, Tool::free_text("free".into(), "".into())];
    let shape = AnswerOptions { continues_reply, starts_thinking, may_think, is_forced, calls_only_first, has_grammar, style, tools };

    let answer: Vec<char> = answer.chars().collect();
    let whole = parse(&shape, &answer, usize::MAX, is_finished);
    assert_eq!(parse(&shape, &answer, 1 + usize::from(form / 5), is_finished), whole);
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
