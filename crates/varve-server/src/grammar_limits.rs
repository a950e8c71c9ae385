//! How much work llguidance may do for a grammar, and the messages for a grammar that needs more.

use std::fmt::Display;

use llguidance::api::ParserLimits;

/// The compiler recurses along references, as deep as the limits on a schema allow. Only what it touches is memory.
pub const COMPILER_STACK_BYTES: usize = 256 << 20;

pub const TOO_MANY_CHOICES: &str =
    "it leaves too many choices open at one place; use fewer optional properties or alternatives";
pub const COSTLY_PATTERNS: &str = "its patterns, lengths or number ranges are too costly to match";

/// For the trial before the stream starts. An optional property takes four items, so an object may have 2,000.
pub fn for_trial() -> ParserLimits {
    ParserLimits { max_items_in_row: 8_192, verbose_errors: false, ..ParserLimits::default() }
}

/// These are far above the trial's, which sees only single bytes and some of the paths. They bound the time that one
/// token's mask takes on the engine's thread.
pub fn for_decoding() -> ParserLimits {
    ParserLimits {
        max_items_in_row: 200_000,
        step_max_items: 1_000_000,
        step_lexer_fuel: 1_000_000,
        ..for_trial()
    }
}

/// Rewrites an error of llguidance in the terms of the user's schema.
pub fn explain(error: impl Display) -> String {
    let text = error.to_string();
    let line = text.lines().next().unwrap_or_default();
    let says = |words: &[&str]| words.iter().any(|words| line.contains(words));
    if says(&["symbols.len()"]) {
        // It asserts its limit, and reports the panic.
        "its grammar has over 65,000 symbols".to_owned()
    } else if says(&["Current row has", "Too many items"]) {
        TOO_MANY_CHOICES.to_owned()
    } else if says(&[
        "too many expressions",
        "too many states",
        "fuel exhausted",
        "initial_lexer_fuel",
        "initial lexer",
    ]) {
        COSTLY_PATTERNS.to_owned()
    } else {
        // It quotes a `$ref` that it cannot follow, whose URL may carry a secret.
        let words = line.split(' ').map(|word| if word.contains("://") { "(a URL)" } else { word });
        words.collect::<Vec<_>>().join(" ").chars().take(300).collect()
    }
}
