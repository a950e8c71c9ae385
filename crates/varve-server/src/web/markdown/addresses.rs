//! Finds the bare addresses in a text, and tells which addresses may become links.

use linkify::{LinkFinder, LinkKind};

const SAFE_SCHEMES: [&str; 3] = ["http://", "https://", "mailto:"];
/// Stands for two underscores while Markdown is parsed. Unicode reserves it for a program's own use.
const UNDERSCORES: &str = "\u{fdd0}";
/// Chinese and Japanese have no spaces, so an address ends at their punctuation.
const WIDE_PUNCTUATION: [char; 13] =
    ['，', '。', '、', '；', '：', '！', '？', '（', '）', '「', '」', '“', '”'];

/// Keeps Markdown from taking the underscores in `https://example.org/__init__.py` for emphasis.
pub fn hide_underscores(text: &str) -> String {
    let hide = |word: &str| match word.split_once("://") {
        // Those that follow an emphasis's start are its end.
        Some((head, tail)) if !head.contains("__") => {
            let (address, rest) = tail.split_at(tail.find([')', '>']).unwrap_or(tail.len()));
            format!("{head}://{}{rest}", address.replace("__", UNDERSCORES))
        }
        _ => word.to_owned(),
    };
    text.split_inclusive(char::is_whitespace).map(hide).collect()
}

pub fn show_underscores(text: &str) -> String {
    text.replace(UNDERSCORES, "__")
}

/// Splits a text into pieces, each with its link if it is an address.
pub fn split(text: &str) -> Vec<(&str, Option<String>)> {
    let mut finder = LinkFinder::new();
    finder.url_must_have_scheme(false);
    let mut pieces = Vec::new();
    for clause in text.split_inclusive(WIDE_PUNCTUATION) {
        let (words, punctuation) = clause.split_at(clause.trim_end_matches(WIDE_PUNCTUATION).len());
        pieces.extend(finder.spans(words).map(|span| (span.as_str(), link(span.as_str(), span.kind()))));
        pieces.extend((!punctuation.is_empty()).then_some((punctuation, None)));
    }
    pieces
}

fn link(words: &str, kind: Option<&LinkKind>) -> Option<String> {
    match kind? {
        LinkKind::Email => Some(format!("mailto:{words}")),
        _ if words.starts_with("www.") => Some(format!("https://{words}")),
        // Without a scheme, the name of a file would pass for a host's.
        _ => is_safe(words).then(|| words.to_owned()),
    }
}

pub fn is_safe(url: &str) -> bool {
    SAFE_SCHEMES
        .iter()
        .any(|scheme| url.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme)))
}
