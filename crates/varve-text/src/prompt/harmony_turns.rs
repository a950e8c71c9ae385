//! Rewrites the turns of a conversation for Harmony's template, in which a message holds one call at most, and a result
//! belongs to the call right before it.

use serde_json::{Value, json};

/// `turns` are as other templates take them, with each run of results in the order of its calls.
pub fn rewrite(turns: Vec<Value>) -> Vec<Value> {
    let mut rewritten = Vec::new();
    let mut turns = turns.into_iter().peekable();
    while let Some(mut turn) = turns.next() {
        let Some(Value::Array(calls)) = turn.get_mut("tool_calls").map(Value::take) else {
            // The template refuses a result without a call.
            if turn["role"] == "tool" {
                turn["role"] = "user".into();
            }
            rewritten.push(turn);
            continue;
        };
        // Beside a call, the template takes either reasoning or text, and writes both as reasoning.
        let thoughts = ["reasoning_content", "content"].map(|key| turn[key].as_str().unwrap_or_default());
        let mut thinking = thoughts.join("\n\n").trim().to_owned();
        for call in calls {
            let is_its_result = |next: &Value| next["role"] == "tool" && next["tool_call_id"] == call["id"];
            let result = turns.next_if(is_its_result);
            let thinking = std::mem::take(&mut thinking);
            rewritten.push(
                json!({"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]}),
            );
            rewritten.extend(result);
        }
        // Results whose ids match no call.
        rewritten.extend(std::iter::from_fn(|| turns.next_if(|next| next["role"] == "tool")));
    }
    rewritten
}
