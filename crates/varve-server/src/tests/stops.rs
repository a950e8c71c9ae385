//! What ends an answer early.

use super::*;
use crate::protocols::{ChatCompletions, Completions, Messages, Responses};

#[test]
fn a_stop_string_matches_control_tokens_from_their_start() {
    let bench = Bench::thinker();
    let cases = [
        ("<|pad|>", "ab\n"),
        ("\n<|pad|>", "ab"),
        ("b\n<|pad|>c", "a"),
        ("<|pa", "ab\n"),
        ("<|pad|><|im_start|>", "ab\nc"),
        ("\nc", "ab"),
        ("pad", "ab\ncd"),
        ("<|pad|>x", "ab\ncd"),
    ];
    let script = "ab\n<|pad|>c<|pad|><|im_start|>d";
    for (stop, expected) in cases {
        let finish = if expected.ends_with('d') { "length" } else { "stop" };
        let request = json!({"prompt": "Code:", "stop": stop});
        let answer = bench.answer::<Completions>(&request, script, Finish::Length);
        assert_eq!(answer.streamed("/choices/0/text"), expected, "{stop:?}");
        assert_eq!(answer.streamed("/choices/0/finish_reason"), finish, "{stop:?}");
        // With tools, white space is held back in case a call follows.
        let request = hello(json!({"stop": stop, "tools": [{"name": "f"}], "reasoning_effort": "none"}));
        let answer = bench.answer::<ChatCompletions>(&request, script, Finish::Length);
        assert_eq!(answer.streamed("/choices/0/delta/content"), expected, "{stop:?}");
    }
}

#[test]
fn a_stop_string_that_ends_in_the_models_stop_token_is_reported() {
    let request = hello(json!({"stop_sequences": [".<|im_end|>"]}));
    let body = Bench::thinker().answer::<Messages>(&request, "Yes.", Finish::Stop(STOP)).body;
    assert_eq!([&body["content"][0]["text"], &body["stop_sequence"]], ["Yes", ".<|im_end|>"]);
}

#[test]
fn stop_token_ids_reach_the_engine_from_every_api_and_outrank_ignore_eos() {
    let bench = Bench::thinker();
    let body = hello(json!({"prompt": "a", "stop_token_ids": [7, STOP], "ignore_eos": true}));
    let prepared = [
        bench.prepare::<Completions>(&body).unwrap().0,
        bench.prepare::<ChatCompletions>(&body).unwrap().0,
        bench.prepare::<Responses>(&body).unwrap().0,
        bench.prepare::<Messages>(&body).unwrap().0,
    ];
    for PreparedRequest { request, .. } in prepared {
        assert!(request.stop_tokens.contains(&7) && request.stop_tokens.contains(&256));
        assert_eq!(request.sampling.logit_bias, [(256, f32::NEG_INFINITY)]);
    }
    for ids in [json!([1 << 20]), json!([-1]), json!("a"), json!(vec![1; 1025])] {
        let error =
            bench.prepare::<Completions>(&json!({"prompt": "a", "stop_token_ids": ids})).err().unwrap();
        assert_eq!(error.param.as_deref(), Some("stop_token_ids"));
    }
}
