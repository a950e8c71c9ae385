//! Finds the formulas in a text, and takes them out before Markdown is parsed, which would eat their signs.

use std::cell::Cell;
use std::fmt::Write;
use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

/// A formula is replaced by its number between two of these. It is a character for private use, which Markdown takes for
/// a letter.
const MARK: char = '\u{f8fe}';

/// A piece of the text that Markdown must not see.
#[derive(Debug, PartialEq)]
pub struct Formula<'a> {
    /// With its delimiters.
    pub source: &'a str,
    /// `None` if it is never closed, or is only a [`MARK`] that the text had of itself.
    pub tex: Option<String>,
    pub is_display: bool,
}

/// A text's formulas.
pub struct Formulas<'a> {
    list: Vec<Formula<'a>>,
    /// The bytes of source that placeholders may still stand for. A reference link repeats the placeholders in its
    /// address, and entities can spell more, so a small text could otherwise stand for gigabytes.
    allowance: Cell<usize>,
}

pub enum Piece<'a> {
    Text(&'a str),
    Formula(&'a Formula<'a>),
}

impl<'a> Formulas<'a> {
    /// Also gives the text with a placeholder for each.
    pub fn take_from(text: &'a str) -> (String, Self) {
        let scanner = Scanner::new(text);
        let mut rest = String::with_capacity(text.len());
        let mut formulas = Vec::new();
        let mut at = 0;
        while let Some(letter) = text[at..].chars().next() {
            if let Some(formula) = scanner.formula_at(at) {
                write!(rest, "{MARK}{}{MARK}", formulas.len()).expect("a string takes any text");
                at += formula.source.len();
                formulas.push(formula);
            } else {
                // An escaped sign opens nothing.
                let is_escape = letter == '\\' && text[at + 1..].starts_with(['\\', '$']);
                let end = at + if is_escape { 2 } else { letter.len_utf8() };
                rest.push_str(&text[at..end]);
                at = end;
            }
        }
        (rest, Formulas { list: formulas, allowance: Cell::new(2 * text.len()) })
    }

    /// Splits a text that may have placeholders.
    pub fn pieces<'b>(&'b self, text: &'b str) -> impl Iterator<Item = Piece<'b>> {
        text.split(MARK).enumerate().map(|(index, part)| {
            let formula =
                part.parse().ok().filter(|_| index % 2 == 1).and_then(|at: usize| self.list.get(at));
            let formula = formula.filter(|formula| formula.source.len() <= self.allowance.get());
            formula.inspect(|formula| self.allowance.update(|bytes| bytes - formula.source.len()));
            formula.map_or(Piece::Text(part), Piece::Formula)
        })
    }

    /// Puts the sources back, for places where nothing is rendered.
    pub fn restore(&self, text: &str) -> String {
        let source = |piece| match piece {
            Piece::Text(text) => text,
            Piece::Formula(formula) => formula.source,
        };
        self.pieces(text).map(source).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Region {
    Prose,
    /// No formula starts here, but the indented lines of one may look like this.
    IndentedCode,
    Code,
}

struct Scanner<'a> {
    text: &'a str,
    /// For each byte.
    regions: Vec<Region>,
}

impl<'a> Scanner<'a> {
    fn new(text: &'a str) -> Self {
        let mut regions = vec![Region::Prose; text.len()];
        for (event, range) in Parser::new(text).into_offset_iter() {
            match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)) => {
                    regions[range].fill(Region::IndentedCode)
                }
                Event::Start(Tag::CodeBlock(_)) | Event::Code(_) => regions[range].fill(Region::Code),
                _ => {}
            }
        }
        Scanner { text, regions }
    }

    fn formula_at(&self, start: usize) -> Option<Formula<'a>> {
        let rest = &self.text[start..];
        let as_source = |end: usize| Formula { source: &self.text[start..end], tex: None, is_display: false };
        if rest.starts_with(MARK) {
            return Some(as_source(start + MARK.len_utf8()));
        }
        if self.regions[start] != Region::Prose || !rest.starts_with(['$', '\\']) {
            return None;
        }
        let delimiters = [("$$", "$$"), (r"\[", r"\]"), (r"\(", r"\)"), ("$", "$")];
        let (opener, closer) = delimiters.into_iter().find(|(opener, _)| rest.starts_with(opener))?;
        let inside = start + opener.len();
        let prefix = self.line_prefix(start);
        let is_block = prefix.is_some() && self.text[inside..].starts_with(['\n', '\r']);
        match self.find_closer(inside, opener, closer, is_block) {
            // Within a line, `\[1\]` is how Markdown escapes a citation.
            Ok(end)
                if opener == r"\[" && prefix.is_none() && self.text[inside..end].parse::<u16>().is_ok() =>
            {
                None
            }
            Ok(end) if opener != "$" || self.is_between_dollars(inside..end) => {
                let is_quoted = prefix.is_some_and(|prefix| prefix.contains('>'));
                let lines = self.text[inside..end].lines();
                let lines =
                    lines.map(|line| if is_quoted { line.trim_start_matches([' ', '>']) } else { line });
                Some(Formula {
                    source: &self.text[start..end + closer.len()],
                    tex: Some(lines.collect::<Vec<_>>().join("\n")),
                    is_display: matches!(opener, "$$" | r"\["),
                })
            }
            // An answer that is still being written, or was cut off, may end in a formula.
            Err(end) if is_block || (opener != "$" && self.text[end..].trim_start().is_empty()) => {
                Some(as_source(start + self.text[start..end].trim_end().len()))
            }
            _ => None,
        }
    }

    /// What comes before `at` in its line, if that is only indentation and the signs of quotes.
    fn line_prefix(&self, at: usize) -> Option<&str> {
        let before = self.text[..at].trim_end_matches([' ', '\t', '>']);
        (before.is_empty() || before.ends_with('\n')).then(|| &self.text[before.len()..at])
    }

    /// Fails with the place where the search ended: at code, at another opener, or at the end of the paragraph. For `$`
    /// that is the end of the line, and a block, whose opener has a line to itself, may have blank lines.
    fn find_closer(&self, from: usize, opener: &str, closer: &str, is_block: bool) -> Result<usize, usize> {
        let bytes = self.text.as_bytes();
        let mut at = from;
        while at < bytes.len() {
            let rest = &bytes[at..];
            let is_blank_line = || rest[1..].iter().find(|byte| !b" \t\r".contains(byte)) == Some(&b'\n');
            if self.regions[at] == Region::Code {
                return Err(at);
            } else if rest.starts_with(closer.as_bytes()) {
                return Ok(at);
            } else if rest.starts_with(opener.as_bytes())
                || (rest[0] == b'\n' && (opener == "$" || (!is_block && is_blank_line())))
            {
                return Err(at);
            }
            at += if matches!(rest, [b'\\', b'\\' | b'$', ..]) { 2 } else { 1 };
        }
        Err(bytes.len())
    }

    /// Tells a formula from what lies between two prices, or two variables of a shell.
    fn is_between_dollars(&self, inside: Range<usize>) -> bool {
        let tex = &self.text[inside.clone()];
        let before = self.text[..inside.start - 1].chars().next_back().unwrap_or(' ');
        let rest = &self.text[inside.end + 1..];
        let after = rest.chars().next().unwrap_or(' ');
        // Such a formula often stands right beside a number, as in `3$\times$3` and `10$^{-3}$`.
        let is_sign = tex.starts_with(['\\', '^', '_']) || matches!(tex, "<" | ">");
        let is_price = !is_sign && (before.is_ascii_digit() || after.is_ascii_digit());
        let is_unit = tex.starts_with(')') || tex.ends_with('(');
        let starts_name = rest
            .trim_start_matches('_')
            .starts_with(|it: char| it.is_ascii_alphabetic() || "{(".contains(it));
        let ends_operand = tex.ends_with(|it: char| it.is_alphanumeric() || "})]|! ".contains(it));
        let is_variable = (starts_name && !ends_operand && tex.len() > 1 && !tex.starts_with(['\\', '^']))
            || (tex.starts_with('{') && after == '{');
        let has_edges = match (tex.starts_with(char::is_whitespace), tex.ends_with(char::is_whitespace)) {
            (false, false) => !tex.is_empty(),
            // Some models pad their formulas. That counts if it has a sign of TeX, or letters and no word.
            (true, true) => {
                let longest_word = tex.split(|letter: char| !letter.is_alphabetic()).map(str::len).max();
                tex.contains(['\\', '^', '_', '=']) || longest_word == Some(1)
            }
            _ => false,
        };
        has_edges && !is_price && !is_unit && !is_variable
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn sources(text: &str) -> Vec<&str> {
        let (rest, formulas) = Formulas::take_from(text);
        assert_eq!(formulas.restore(&rest), text);
        formulas.list.iter().map(|formula| formula.source).collect()
    }

    #[test]
    fn each_kind_of_delimiter_is_found() {
        let all = [
            "$a*b*c$",
            r"\(a_1\)",
            r"\[ a \\[2pt] b \]",
            "$$\n- 2x\n\n    + 1\n$$",
            "$ x^2 $",
            "$ n $",
            r"$5\$$",
        ];
        for source in all {
            assert_eq!(sources(&format!("é\n{source} and **{source}**th"))[0], source);
        }
        assert_eq!(sources("It costs $5, so $x$ is the $n$th"), ["$x$", "$n$"]);
    }

    #[test]
    fn a_sign_beside_a_number_is_a_formula() {
        let text = r"3$\times$3, 10$^{-3}$, $\sim$50, p$<$0.05, C$_6$12, Na$^+$ions and _so $x^*$_";
        assert_eq!(sources(text), [r"$\times$", "$^{-3}$", r"$\sim$", "$<$", "$_6$", "$^+$", "$x^*$"]);
    }

    #[test]
    fn prices_variables_and_code_are_no_formulas() {
        let texts = [
            "$5 and $10",
            "from $5-$10, or US$5/$7",
            "5$ or 6$, 5 $ or 6 $.",
            "| Price ($) | Cost ($) |",
            "| $ | $ |",
            "$HOME/$USER and $PATH:$HOME, $a and $b",
            "${name}${suffix} and ${a}_${b}",
            r#"cp "$from" "$to""#,
            "$list[$i] and $a->$b, or $_GET/$_POST",
            "It was $5 and is **$N** now",
            r"\$a\$ and \\(b\\)",
            "`$a$` and $5 `b$`\n```sh\necho $$ \\(a\\) $$\n```\n\n    $a$",
            r"As \[1\] and \[23\] say",
            "$a\nb$",
            "It is $$ dear\n\nand $$ too\n\nso",
        ];
        texts.iter().for_each(|text| assert_eq!(sources(text), [""; 0], "{text}"));
    }

    #[test]
    fn placeholders_stand_for_no_more_than_twice_the_text() {
        let (rest, formulas) = Formulas::take_from("$a+b$");
        assert_eq!(formulas.restore(&rest.repeat(100)).matches('$').count(), 4);
    }

    #[test]
    fn any_mix_of_signs_is_restored_exactly_and_parsed() {
        let signs = vec![
            "$", "$$", "\\", "(", ")", "[", "]", "`", "\n", "\r", " ", ">", "|", "-", "é", "1", "a",
            "\u{f8fe}",
        ];
        let config = Config {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        proptest!(config, |(signs in prop::collection::vec(prop::sample::select(signs), 0..24))| {
            let text = signs.concat();
            sources(&text);
            super::super::parse(&text);
        });
    }

    #[test]
    fn a_formula_in_a_quote_loses_the_quotes_signs() {
        let (_, formulas) = Formulas::take_from("> $$\n> a\n> $$");
        assert_eq!(formulas.list[0].tex.as_deref(), Some("\na\n"));
    }

    #[test]
    fn an_open_formula_and_the_placeholders_own_mark_stay_as_they_are() {
        assert_eq!(sources("So\n$$\n- a*b*c \\\\\n"), ["$$\n- a*b*c \\\\"]);
        assert_eq!(sources(r"So \(a*b*"), [r"\(a*b*"]);
        assert_eq!(sources(&format!("{MARK}0{MARK} `{MARK}`")).len(), 3);
    }
}
