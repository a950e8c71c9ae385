//! Turns TeX into a tree of MathML, with KaTeX.

use std::sync::LazyLock;

use katex::dom_tree::HtmlDomNode;
use katex::macros::MacroDefinition;
use katex::mathml_tree::{MathDomNode, MathNode, MathNodeType};
use katex::{KatexContext, OutputFormat, Settings, StrictMode, StrictSetting};
use serde_json::{Map, Value, json};

const MAX_TEX_BYTES: usize = 8 << 10;
/// A formula with one of these shows as its source. Definitions can expand to any size, and the last three write to the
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
/// These allocate as many columns as their argument says.
const REFUSED_ENVIRONMENTS: [&str; 3] = ["alignat", "alignat*", "alignedat"];

static CONTEXT: LazyLock<KatexContext> = LazyLock::new(|| {
    let mut context = KatexContext::default();
    context.environments.retain(|name, _| !REFUSED_ENVIRONMENTS.contains(&name.as_str()));
    context
});

/// The children of the `math` element. `None` if the formula is wrong, too long or too deeply nested.
pub fn convert(tex: &str, is_display: bool) -> Option<Vec<Value>> {
    let is_used = |command: &&str| {
        tex.match_indices(command)
            .any(|(at, _)| !tex[at + command.len()..].starts_with(|it: char| it.is_ascii_alphabetic()))
    };
    if tex.len() > MAX_TEX_BYTES || REFUSED_COMMANDS.iter().any(is_used) {
        return None;
    }
    let settings = Settings::builder()
        .display_mode(is_display)
        .output(OutputFormat::Mathml)
        .strict(StrictSetting::Mode(StrictMode::Ignore))
        .build();
    // Models copy this from LaTeX documents, and it shows nothing.
    settings.macros.borrow_mut().insert(r"\label".into(), MacroDefinition::StaticStr(r"\@firstoftwo{}"));
    let span = katex::render_to_dom_tree(&CONTEXT, tex, &settings).ok()?;
    let [HtmlDomNode::MathML(math)] = &span.children[..] else { return None };
    let mut children = Vec::new();
    math.children.iter().for_each(|child| append(child, &mut children));
    Some(children)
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
        for tex in
            [r"\boxed{1}\tag{2}", r"\begin{split}a&=b\\[2pt]&=c\end{split}", r"\text{速度 $v$}\left(\right)"]
        {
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
            "{".repeat(2000) + &"}".repeat(2000),
            r"\frac1{".repeat(500) + &"}".repeat(500),
            "a".repeat(MAX_TEX_BYTES + 1),
        ];
        formulas.iter().for_each(|tex| assert_eq!(convert(tex, true), None, "{tex}"));
    }
}
