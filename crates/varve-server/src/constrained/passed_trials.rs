//! The grammars that have lately passed their trial in the sandbox. An agent sends the same tools with every request.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use sha2::{Digest, Sha256};

use crate::caller::Caller;
use crate::error::ApiResult;

const MAX_KEPT: usize = 64;

/// Each is kept with its caller, so that the time of a request tells nothing of another caller's schemas.
#[derive(Default)]
pub struct PassedTrials(Mutex<VecDeque<(usize, [u8; 32])>>);

impl PassedTrials {
    /// The verdict of `trial`, unless the grammar has passed before. A failure is not kept, since a busy PC may cause one.
    pub fn verdict(
        &self,
        caller: Caller,
        grammar: String,
        trial: impl FnOnce(String) -> ApiResult<Result<(), String>>,
    ) -> ApiResult<Result<(), String>> {
        let passed = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (caller.key_index, Sha256::digest(&grammar).into());
        if passed().contains(&key) {
            return Ok(Ok(()));
        }
        let verdict = trial(grammar)?;
        if verdict.is_ok() {
            let mut passed = passed();
            passed.push_front(key);
            passed.truncate(MAX_KEPT);
        }
        Ok(verdict)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_callers_own_recent_pass_spares_a_trial() {
        let trials = PassedTrials::default();
        let is_tried = |key_index: usize, grammar: &str| {
            let mut is_tried = false;
            let trial = |grammar: String| {
                is_tried = true;
                Ok(if grammar == "costly" { Err(grammar) } else { Ok(()) })
            };
            let verdict = trials.verdict(Caller::with_key(key_index, "key"), grammar.into(), trial);
            assert_eq!(verdict.unwrap().is_ok(), grammar != "costly");
            is_tried
        };
        assert_eq!([is_tried(0, "a"), is_tried(0, "a"), is_tried(1, "a")], [true, false, true]);
        assert!(is_tried(0, "costly") && is_tried(0, "costly"));
        assert!((0..MAX_KEPT).all(|number| is_tried(0, &number.to_string())) && is_tried(0, "a"));
    }
}
