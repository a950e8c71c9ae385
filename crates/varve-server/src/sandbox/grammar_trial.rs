//! Tries a grammar out before the stream starts, so that one which is too costly gets a 400 and not a broken stream.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities};
use llguidance::{Matcher, ParserFactory};

use crate::grammar_limits::{self, COSTLY_PATTERNS, TOO_MANY_CHOICES, explain};

const WALKS: usize = 4;
const BYTES_PER_WALK: usize = 96;
const QUOTE: u32 = b'"' as u32;
/// llguidance marks special tokens with this byte, and the special tokens come after it.
const END_OF_BYTES: u32 = 0xFF;

/// Compiles the grammar for a vocabulary of single bytes, and follows some random paths through it. The paths are the
/// same every time, and so is the verdict.
pub fn explore(grammar: String) -> Result<(), String> {
    let bytes = ApproximateTokEnv::single_byte_env();
    let mut factory = ParserFactory::new(&bytes, InferenceCapabilities::default(), &[]).map_err(explain)?;
    *factory.quiet().limits_mut() = grammar_limits::for_trial();
    let mut start = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar)));
    start.compute_mask().map_err(explain)?;
    let mut random = Random(1);
    for _ in 0..WALKS {
        match walk(start.clone(), &mut random) {
            Err(cause) if [TOO_MANY_CHOICES, COSTLY_PATTERNS].contains(&cause.as_str()) => return Err(cause),
            // Any other error is a dead end of this one path, which says nothing of the grammar's cost.
            _ => {}
        }
    }
    Ok(())
}

fn walk(mut matcher: Matcher, random: &mut Random) -> Result<(), String> {
    for _ in 0..BYTES_PER_WALK {
        let mask = matcher.compute_mask_or_eos().map_err(explain)?;
        let allowed: Vec<u32> = (0..END_OF_BYTES).filter(|&byte| mask.is_allowed(byte)).collect();
        if allowed.is_empty() {
            break;
        }
        // Without this bias, a walk would stay in its first string.
        let takes_quote = mask.is_allowed(QUOTE) && random.below(4) == 0;
        let byte = if takes_quote { QUOTE } else { allowed[random.below(allowed.len())] };
        matcher.consume_token(byte).map_err(explain)?;
    }
    Ok(())
}

/// Knuth's linear congruential generator.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}
