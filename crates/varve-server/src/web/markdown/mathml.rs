//! Turns TeX into a tree of MathML, with KaTeX.

use std::panic::{self, AssertUnwindSafe};
use std::sync::LazyLock;

use katex::dom_tree::HtmlDomNode;
use katex::macros::MacroDefinition;
use katex::mathml_tree::{MathDomNode, MathNode, MathNodeType};
use katex::{KatexContext, OutputFormat, Settings, StrictMode, StrictSetting};
use serde_json::{Map, Value, json};

const MAX_TEX_BYTES: usize = 8 << 10;
/// A formula with one of these shows as its source. Definitions can expand to any size. The last three write to the
/// server's terminal.
const REFUSED_COMMANDS: [&str; 12] = [
    r"\def",
    r"\gdef",
    r"\edef",
    r"\xdef",
    r"\let",
    r"\futurelet",
    r"\newcommand",
    r"\renewcommand",
    r"\providecommand",
    r"\message",
    r"\errmessage",
    r"\show",
];
/// KaTeX trusts no formula with these, and would draw the command's name without its arguments.
const UNTRUSTED_COMMANDS: [&str; 7] =
    [r"\href", r"\url", r"\includegraphics", r"\htmlClass", r"\htmlData", r"\htmlId", r"\htmlStyle"];
/// KaTeX expands what follows one of these by recursion, which its limit on nesting does not cover. Too many in a formula
/// would overflow the stack, and that aborts the process.
const RECURSIVE_COMMANDS: [&str; 5] = [r"\dots", r"\expandafter", r"\Braket", r"\Set", r"\set"];
const MAX_RECURSIVE_COMMANDS: usize = 64;
/// These allocate as many columns as their argument says.
const REFUSED_ENVIRONMENTS: [&str; 3] = ["alignat", "alignat*", "alignedat"];

static CONTEXT: LazyLock<KatexContext> = LazyLock::new(|| {
    let mut context = KatexContext::default();
    context.environments.retain(|name, _| !REFUSED_ENVIRONMENTS.contains(&name.as_str()));
    context
});

/// The children of the `math` element. `None` if the formula is wrong, too long or too deeply nested.
pub fn convert(tex: &str, is_display: bool) -> Option<Vec<Value>> {
    if tex.len() > MAX_TEX_BYTES
        || has_internal_command(tex)
        || count_uses(tex, &REFUSED_COMMANDS) > 0
        || count_uses(tex, &UNTRUSTED_COMMANDS) > 0
        || count_uses(tex, &RECURSIVE_COMMANDS) > MAX_RECURSIVE_COMMANDS
    {
        return None;
    }
    let settings = Settings::builder()
        .display_mode(is_display)
        .output(OutputFormat::Mathml)
        .strict(StrictSetting::Mode(StrictMode::Ignore))
        .build();
    // Models copy this from LaTeX documents, and it shows nothing.
    settings.macros.borrow_mut().insert(r"\label".into(), MacroDefinition::StaticStr(r"\@firstoftwo{}"));
    // A panic in KaTeX must cost only this formula, and not all texts of the request.
    let render = AssertUnwindSafe(|| katex::render_to_dom_tree(&CONTEXT, tex, &settings));
    let span = panic::catch_unwind(render).ok()?.ok()?;
    let [HtmlDomNode::MathML(math)] = &span.children[..] else { return None };
    let mut children = Vec::new();
    math.children.iter().for_each(|child| append(child, &mut children));
    Some(children)
}

/// KaTeX's own commands have an `@` in their names. Some make definitions, and `\df@tag` repeats a text of any length.
fn has_internal_command(tex: &str) -> bool {
    let is_internal =
        |rest: &str| rest.trim_start_matches(|it: char| it.is_ascii_alphabetic()).starts_with('@');
    // A row of a commutative diagram may begin with `@`.
    tex.replace(r"\\", " ").split('\\').skip(1).any(is_internal)
}

fn count_uses(tex: &str, commands: &[&str]) -> usize {
    commands
        .iter()
        .flat_map(|command| tex.match_indices(command))
        .filter(|(at, command)| !tex[at + command.len()..].starts_with(|it: char| it.is_ascii_alphabetic()))
        .count()
}

fn append(node: &MathDomNode, siblings: &mut Vec<Value>) {
    match node {
        MathDomNode::Text(text) => siblings.push(text.text.as_str().into()),
        MathDomNode::Space(space) => {
            siblings.push(json!(["mspace", {"width": format!("{:.4}em", space.width)}]))
        }
        MathDomNode::Fragment(fragment) => fragment.children.iter().for_each(|child| append(child, siblings)),
        // It pairs the formula with its source, which the tree has already.
        MathDomNode::Math(MathNode { node_type: MathNodeType::Semantics, children, .. }) => {
            children.iter().take(1).for_each(|child| append(child, siblings));
        }
        // These cells make room for numbers of equations, which are not shown, and would shift the columns' alignment.
        MathDomNode::Math(MathNode { classes, .. })
            if classes.contains("mtr-glue") || classes.contains("mml-eqn-num") => {}
        MathDomNode::Math(MathNode { node_type, attributes, children, .. }) => {
            let mut attributes: Map<_, _> =
                attributes.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect();
            // The page compares trees, to keep the blocks that have not changed.
            attributes.sort_keys();
            let mut element = vec![node_type.as_ref().into(), attributes.into()];
            children.iter().for_each(|child| append(child, &mut element));
            siblings.push(element.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_models_write_is_converted() {
        let fraction = json!(["mrow", {}, ["mfrac", {}, ["mi", {}, "a"], ["mn", {}, "2"]]]);
        assert_eq!(convert(r"\frac a2\label{half}", false), Some(vec![fraction]));
        for tex in [
            r"\boxed{1}\tag{2}",
            r"\begin{split}a&=b\\[2pt]&=c\end{split}",
            r"\text{速度 $v$}\left(\right)",
            r"\begin{CD}A@>f>>B\\@VVV@VVV\\C@>>>D\end{CD}\longrightarrow",
        ] {
            assert!(convert(tex, true).is_some(), "{tex}");
        }
    }

    #[test]
    fn what_could_exhaust_the_server_or_write_to_its_log_is_refused() {
        let formulas = [
            r"\def\a#1{\a{#1#1}}\a x".to_owned(),
            r"\newcommand{\a}[1]{\a{#1#1}}\a x".to_owned(),
            r"\begin{alignedat}{999999999}a\end{alignedat}".to_owned(),
            r"\errmessage{forged}".to_owned(),
            r"\tag{a}\df@tag\df@tag".to_owned(),
            "{".repeat(2000) + &"}".repeat(2000),
            r"\frac1{".repeat(500) + &"}".repeat(500),
            "a".repeat(MAX_TEX_BYTES + 1),
            r"\dots".repeat(1600),
            r"\set{".repeat(1300) + &"}".repeat(1300),
            r"\bra@ket{}{\set{||}}{}{}{|}".to_owned(),
            r#"\char"FFFFFFFFFFFF"#.to_owned(),
        ];
        formulas.iter().for_each(|tex| assert_eq!(convert(tex, true), None, "{tex}"));
    }

    #[test]
    fn what_would_lose_its_arguments_is_refused() {
        assert_eq!(convert(r"\href{https://example.org}{x}", false), None);
    }

    #[test]
    fn the_deepest_recursion_that_is_allowed_fits_the_stack() {
        let nested = |opener: &str, depth: usize, tex: &str| opener.repeat(depth) + tex + &"}".repeat(depth);
        let dots = r"\dots".repeat(MAX_RECURSIVE_COMMANDS);
        assert!(convert(&nested(r"\frac1{", 14, &dots), true).is_some());
        // A command that is refused for its depth has been expanded by then.
        let sets = nested(r"\Set{", MAX_RECURSIVE_COMMANDS, "x");
        assert_eq!(convert(&nested(r"\frac1{", 14, &sets), true), None);
    }
}
