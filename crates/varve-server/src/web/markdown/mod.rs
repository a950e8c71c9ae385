//! Parses a model's Markdown into a tree from which the page builds its elements.
//!
//! A node is a string, or `[tag, attributes, ...children]`. No markup leaves here and the page parses none, so there
//! is nothing to sanitise: HTML in the source is text, and an image is a link, which fetches nothing. A formula is
//! a `math` node, whose children are MathML in the same form.

mod addresses;
mod formulas;
mod mathml;

use std::cell::Cell;

use pulldown_cmark::{
    Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, TextMergeStream,
};
use serde_json::{Value, json};

use addresses::is_safe;
use formulas::{Formula, Formulas, Piece};

/// Deeper elements are left out, and their text is kept.
const MAX_DEPTH: usize = 32;
/// With more than this in all its tables, a text shows them as plain lines.
const MAX_CELLS: usize = 1 << 17;
/// Of all formulas in one request. Their trees take up to a thousand times as much, and further ones stay source.
const MAX_TEX_BYTES: usize = 128 << 10;

/// The blocks of `text`.
pub fn parse(text: &str) -> Vec<Value> {
    parse_within(text, &Cell::new(MAX_TEX_BYTES))
}

/// The blocks of each text.
pub fn parse_all(texts: &[String]) -> Vec<Vec<Value>> {
    let tex_allowance = Cell::new(MAX_TEX_BYTES);
    texts.iter().map(|text| parse_within(text, &tex_allowance)).collect()
}

fn parse_within(text: &str, tex_allowance: &Cell<usize>) -> Vec<Value> {
    let (text, formulas) = Formulas::take_from(text);
    let text = addresses::hide_underscores(&text);
    let mut options = Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    options.set(Options::ENABLE_TABLES, possible_cells(&text) <= MAX_CELLS);
    let mut tree = Tree {
        formulas: &formulas,
        tex_allowance,
        blocks: Vec::new(),
        open: Vec::new(),
        skipped: 0,
        columns: Vec::new(),
    };
    for event in TextMergeStream::new(Parser::new_ext(&text, options)) {
        match event {
            Event::Start(tag) => tree.open(tag),
            Event::End(TagEnd::HtmlBlock) => tree.close_html(),
            Event::End(_) => tree.close(),
            Event::Text(text) if !tree.is_inside("pre") => tree.add_prose(&text),
            // A cell of a table has no other way to break its line.
            Event::InlineHtml(tag) if is_line_break(&tag) => tree.children().push(json!(["br", {}])),
            Event::Text(text)
            | Event::Html(text)
            | Event::InlineHtml(text)
            | Event::InlineMath(text)
            | Event::DisplayMath(text)
            | Event::FootnoteReference(text) => tree.add_text(&tree.source(&text)),
            Event::Code(code) => {
                let code = tree.source(&code);
                tree.children().push(json!(["code", {}, code]));
            }
            // Chat models mean their line breaks.
            Event::SoftBreak | Event::HardBreak => tree.children().push(json!(["br", {}])),
            Event::Rule => tree.children().push(json!(["hr", {}])),
            Event::TaskListMarker(is_done) => tree.add_text(if is_done { "☑ " } else { "☐ " }),
        }
    }
    tree.blocks
}

/// An upper bound. Short rows are filled up to the head's width, so a small text can stand for millions of cells.
fn possible_cells(text: &str) -> usize {
    let mut bars = 0;
    let mut cells = 0_usize;
    for line in text.lines() {
        let ends_table = line.trim_matches([' ', '\t']).is_empty();
        bars = if ends_table { 0 } else { line.matches('|').count().max(bars) };
        cells = cells.saturating_add((bars + 1) * line.split('\r').count());
    }
    cells
}

struct Tree<'a> {
    formulas: &'a Formulas<'a>,
    /// The bytes of formulas that may still be converted.
    tex_allowance: &'a Cell<usize>,
    blocks: Vec<Value>,
    /// The elements that have begun, outermost first.
    open: Vec<Vec<Value>>,
    /// Those beyond the greatest depth.
    skipped: usize,
    /// Of the table that is being read.
    columns: Vec<Alignment>,
}

impl Tree<'_> {
    fn children(&mut self) -> &mut Vec<Value> {
        self.open.last_mut().unwrap_or(&mut self.blocks)
    }

    fn is_inside(&self, tag: &str) -> bool {
        self.open.iter().any(|element| element[0] == tag)
    }

    /// A piece of the text as it was written, for places where nothing is rendered.
    fn source(&self, text: &str) -> String {
        self.formulas.restore(&addresses::show_underscores(text))
    }

    /// Adds text in which formulas are rendered, and bare addresses become links.
    fn add_prose(&mut self, text: &str) {
        let formulas = self.formulas;
        for piece in formulas.pieces(&addresses::show_underscores(text)) {
            match piece {
                Piece::Formula(formula) => self.add_formula(formula),
                Piece::Text(text) if self.is_inside("a") => self.add_text(text),
                Piece::Text(text) => self.add_with_links(text),
            }
        }
    }

    /// What cannot be rendered is a `tex` node with its exact source.
    fn add_formula(&mut self, Formula { source, tex, is_display }: &Formula) {
        self.tex_allowance.update(|bytes| bytes.saturating_sub(source.len()));
        let tex = tex.as_ref().filter(|_| self.tex_allowance.get() > 0);
        let node = match tex.and_then(|tex| mathml::convert(tex, *is_display)) {
            Some(children) => {
                let head = [json!("math"), json!({"source": source, "is_display": is_display})];
                head.into_iter().chain(children).collect()
            }
            None => json!(["tex", {}, source]),
        };
        self.children().push(node);
    }

    fn add_with_links(&mut self, text: &str) {
        for (words, href) in addresses::split(text) {
            match href {
                Some(href) => self.children().push(json!(["a", {"href": href}, words])),
                None => self.add_text(words),
            }
        }
    }

    fn add_text(&mut self, text: &str) {
        // An element's tag is never last, because its attributes follow.
        match self.children().last_mut() {
            Some(Value::String(before)) => before.push_str(text),
            _ => self.children().push(text.into()),
        }
    }

    fn open(&mut self, tag: Tag) {
        if self.open.len() == MAX_DEPTH {
            self.skipped += 1;
            return;
        }
        let plain = |name: &str| (name.to_owned(), json!({}));
        let (name, attributes) = match tag {
            Tag::Paragraph => plain("p"),
            Tag::Heading { level, .. } => plain(&level.to_string()),
            Tag::BlockQuote(_) => plain("blockquote"),
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
                ("pre".into(), json!({"language": info.split([' ', ',']).next()}))
            }
            Tag::CodeBlock(CodeBlockKind::Indented) => plain("pre"),
            Tag::HtmlBlock => ("pre".into(), json!({"language": "html"})),
            Tag::List(Some(start)) => ("ol".into(), json!({"start": start})),
            Tag::List(None) => plain("ul"),
            Tag::Item => plain("li"),
            Tag::Table(columns) => {
                self.columns = columns;
                plain("table")
            }
            Tag::TableHead => ("tr".into(), json!({"is_head": true})),
            Tag::TableRow => plain("tr"),
            Tag::TableCell => self.cell(),
            Tag::Emphasis => plain("em"),
            Tag::Strong => plain("strong"),
            Tag::Strikethrough => plain("del"),
            Tag::Link { link_type: LinkType::Email, dest_url, .. } => {
                ("a".into(), json!({"href": format!("mailto:{}", self.source(&dest_url))}))
            }
            Tag::Link { dest_url, .. } if is_safe(&dest_url) => {
                ("a".into(), json!({"href": self.source(&dest_url)}))
            }
            Tag::Image { dest_url, .. } if is_safe(&dest_url) => {
                ("a".into(), json!({"href": self.source(&dest_url), "is_image": true}))
            }
            _ => plain("span"),
        };
        self.open.push(vec![name.into(), attributes]);
    }

    fn cell(&mut self) -> (String, Value) {
        let row = self.children();
        let name = if row[1]["is_head"] == true { "th" } else { "td" };
        let column = row.len() - 2;
        let attributes = match self.columns.get(column) {
            Some(Alignment::Center) => json!({"align": "center"}),
            Some(Alignment::Right) => json!({"align": "right"}),
            _ => json!({}),
        };
        (name.into(), attributes)
    }

    /// Markdown takes a `<br>` that has a line to itself for a block of HTML.
    fn close_html(&mut self) {
        if let Some(element) = self.open.last_mut().filter(|_| self.skipped == 0)
            && element.get(2).and_then(Value::as_str).is_some_and(|html| is_line_break(html.trim()))
        {
            *element = vec!["br".into(), json!({})];
        }
        self.close();
    }

    fn close(&mut self) {
        if self.skipped > 0 {
            self.skipped -= 1;
        } else if let Some(element) = self.open.pop() {
            self.children().push(element.into());
        }
    }
}

fn is_line_break(tag: &str) -> bool {
    tag.trim_end_matches(['>', '/', ' ']).eq_ignore_ascii_case("<br")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str, blocks: Value) {
        assert_eq!(Value::from(parse(text)), blocks, "{text}");
    }

    #[test]
    fn blocks_become_elements() {
        check("## A *b* `c`", json!([["h2", {}, "A ", ["em", {}, "b"], " ", ["code", {}, "c"]]]));
        check("3. [x] a", json!([["ol", {"start": 3}, ["li", {}, "☑ a"]]]));
        check(
            "```rust,ignore\nlet a;\nstill open",
            json!([["pre", {"language": "rust"}, "let a;\nstill open"]]),
        );
        let head = json!(["tr", {"is_head": true}, ["th", {}, "a"], ["th", {"align": "right"}, "b"]]);
        let row = json!(["tr", {}, ["td", {}, "1"], ["td", {"align": "right"}, "2"]]);
        check("a|b\n-|-:\n1|2", json!([["table", {}, head, row]]));
    }

    #[test]
    fn markup_stays_text_and_only_plain_addresses_are_linked() {
        check("<script>a()</script>", json!([["pre", {"language": "html"}, "<script>a()</script>"]]));
        check("a <img onerror=b()>", json!([["p", {}, "a <img onerror=b()>"]]));
        for url in
            ["javascript:a()", "JaVa&#115;cript:a()", "data:text/html,a", "//host", "/monitor", "é€€€€"]
        {
            check(
                &format!("[a]({url})![b]({url})"),
                json!([["p", {}, ["span", {}, "a"], ["span", {}, "b"]]]),
            );
        }
        let image = json!(["a", {"href": "HTTPS://example.org/a.png", "is_image": true}, "a"]);
        check("![a](HTTPS://example.org/a.png)", json!([["p", {}, image]]));
    }

    #[test]
    fn a_formula_keeps_its_signs_wherever_it_stands() {
        let table = &parse("a|b\n-|-\n$P(A|B)$|1<BR />2")[0];
        assert_eq!(table[3][2][2][1], json!({"source": "$P(A|B)$", "is_display": false}));
        assert_eq!(table[3][3], json!(["td", {}, "1", ["br", {}], "2"]));
        check("So $\\nope *a* \\\\$", json!([["p", {}, "So ", ["tex", {}, "$\\nope *a* \\\\$"]]]));
        check(
            "[a](http://b/$c$) <i $d$>",
            json!([["p", {}, ["a", {"href": "http://b/$c$"}, "a"], " <i ", parse("$d$")[0][2], ">"]]),
        );
        check("<div>\n$a$", json!([["pre", {"language": "html"}, "<div>\n$a$"]]));
    }

    #[test]
    fn a_request_converts_only_so_many_formulas() {
        let half = format!("$a$ ${}$", "b".repeat(MAX_TEX_BYTES / 2));
        let first_tags = parse_all(&vec![half; 3]).into_iter().map(|blocks| blocks[0][2][0].clone());
        assert_eq!(first_tags.collect::<Vec<_>>(), ["math", "math", "tex"]);
    }

    #[test]
    fn a_line_break_between_paragraphs_is_no_block_of_code() {
        check("a\n\n<br>\n\nb", json!([["p", {}, "a"], ["br", {}], ["p", {}, "b"]]));
        check("```html\n<br>\n```", json!([["pre", {"language": "html"}, "<br>\n"]]));
    }

    #[test]
    fn bare_addresses_become_links_and_names_of_files_do_not() {
        let link = |href: &str, words: &str| json!(["a", {"href": href}, words]);
        let url = "https://example.org/a_b?c=1&d=2";
        check(&format!("See ({url})."), json!([["p", {}, "See (", link(url, url), ")."]]));
        check(
            "www.example.org main.rs",
            json!([["p", {}, link("https://www.example.org", "www.example.org"), " main.rs"]]),
        );
        check("me@example.org", json!([["p", {}, link("mailto:me@example.org", "me@example.org")]]));
        check(
            &format!("[{url}](http://e) `{url}`"),
            json!([["p", {}, link("http://e", url), " ", ["code", {}, url]]]),
        );
    }

    #[test]
    fn an_address_keeps_its_underscores_and_ends_at_wide_punctuation() {
        let url = "https://example.org/__main__.html#a.__init__";
        let link = json!(["a", {"href": url}, url]);
        check(&format!("{url} <{url}> `{url}`"), json!([["p", {}, link, " ", link, " ", ["code", {}, url]]]));
        check(&format!("_see [{url}]({url})_"), json!([["p", {}, ["em", {}, "see ", link]]]));
        check(&format!("见 {url}。然后"), json!([["p", {}, "见 ", link, "。然后"]]));
    }

    #[test]
    fn tables_that_would_be_filled_up_beyond_measure_stay_lines() {
        for end in ["\n", "\r\n", "\r"] {
            let table = |side: usize| {
                format!(
                    "{}\n{}\n{}\n\n",
                    "|a".repeat(side),
                    "|-".repeat(side),
                    format!("b{end}").repeat(side)
                )
            };
            assert_eq!(parse(&table(20).repeat(3))[0][0], "table");
            assert_eq!(parse(&table(250).repeat(3))[0][0], "p");
        }
    }

    #[test]
    fn endless_nesting_is_cut_and_keeps_its_text() {
        for depth in (MAX_DEPTH - 4..MAX_DEPTH + 2).chain([20_000]) {
            let text = ["word", "-", "cell"].map(|line| format!("{} |{line}|\n", ">".repeat(depth))).concat();
            let tree = Value::from(parse(&text)).to_string();
            assert!(tree.matches("blockquote").count() <= MAX_DEPTH && tree.contains("cell"), "{tree}");
        }
    }
}
