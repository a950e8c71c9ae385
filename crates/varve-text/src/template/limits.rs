//! Bounds on the size, depth, memory and time of a chat template, which may come from any model file.
//!
//! minijinja's fuel bounds the time and memory of a rendering, and its parser limits the nesting of brackets and
//! blocks. But it recurses without a limit along a chain of operators, filters or `elif`s, and into a nested value. So
//! the source is checked before it is parsed, and each assignment gets a filter that checks the value's depth.

use std::{panic, thread};

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value};

use crate::{Error, Result};

const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_TOKENS: usize = 100_000;
const MAX_TOKENS_PER_TAG: usize = 1_000;
const MAX_ELIFS: usize = 1_000;
/// One unit pays for an instruction or for 64 bytes of data. This is ample for tens of thousands of messages.
const FUEL: u64 = 10_000_000;
/// The JSON of a request nests 100 levels deep at most.
const MAX_VALUE_DEPTH: usize = 128;
/// The check for depth visits only this many items of a value, so that an assignment stays cheap.
const MAX_VISITS: usize = 4 * MAX_VALUE_DEPTH;
/// Holds the deepest recursion that the limits allow, also in a debug build. Only the part in use takes memory.
const STACK_BYTES: usize = 64 << 20;

const CHECK_DEPTH: &str = "varve_check_depth";

/// Runs `work` on a new thread whose stack is large enough, whatever the caller's is.
pub fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("varve-template".to_owned()).stack_size(STACK_BYTES);
        let thread = builder
            .spawn_scoped(scope, work)
            .map_err(|cause| Error::Template(format!("cannot start a thread: {cause}")))?;
        thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// Sets the fuel, and adds the filter that [`with_checks`] calls.
pub fn install(environment: &mut Environment) {
    environment.set_fuel(Some(FUEL));
    environment.add_filter(CHECK_DEPTH, check_depth);
}

/// Refuses a source that is too large or too deep. Otherwise returns it with a filter at the end of each assignment.
/// The filter returns its operand, so the meaning stays the same.
pub fn with_checks(source: &str, syntax: &SyntaxConfig) -> Result<String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(Error::Template(format!("it is larger than {} MiB", MAX_SOURCE_BYTES >> 20)));
    }
    let mut checked = String::new();
    let mut copied = 0;
    let mut tag = Vec::new();
    let mut elifs = 0;
    // The parser meets the same error as the lexer does, and reports it with its line.
    for (index, (token, span)) in
        tokenize(source, false, syntax.clone()).map_while(|next| next.ok()).enumerate()
    {
        if matches!(token, Token::BlockStart | Token::VariableStart) {
            tag.clear();
        }
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        let excess = if index >= MAX_TOKENS {
            Some(format!("it has more than {MAX_TOKENS} tokens"))
        } else if tag.len() > MAX_TOKENS_PER_TAG {
            Some(format!("a tag in line {} has more than {MAX_TOKENS_PER_TAG} tokens", span.start_line))
        } else if elifs > MAX_ELIFS {
            Some(format!("it has more than {MAX_ELIFS} `elif` tags"))
        } else {
            None
        };
        if let Some(excess) = excess {
            return Err(Error::Template(excess));
        }
        if matches!(token, Token::BlockEnd) && assigns_container(&tag) {
            let at = span.start_offset as usize;
            checked.extend([&source[copied..at], "|", CHECK_DEPTH, " "]);
            copied = at;
        }
        tag.push(token);
    }
    Ok(checked + &source[copied..])
}

/// Whether `tag` is an assignment that ends in something which may hold other values.
fn assigns_container(tag: &[Token]) -> bool {
    let is_assignment = matches!(tag.get(1), Some(Token::Ident("set")))
        && tag.iter().any(|token| matches!(token, Token::Assign));
    is_assignment
        && matches!(
            tag.last(),
            Some(Token::Ident(_) | Token::ParenClose | Token::BracketClose | Token::BraceClose)
        )
}

/// Printing, comparing and freeing a value recurse into it, and a loop can nest one ever deeper.
fn check_depth(value: Value) -> std::result::Result<Value, minijinja::Error> {
    let mut visits_left = MAX_VISITS;
    if is_too_deep(&value, 0, &mut visits_left) {
        let problem = format!("a value is nested more than {MAX_VALUE_DEPTH} levels deep");
        return Err(minijinja::Error::new(ErrorKind::InvalidOperation, problem));
    }
    Ok(value)
}

fn is_too_deep(value: &Value, depth: usize, visits_left: &mut usize) -> bool {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Map) {
        return false;
    }
    if depth == MAX_VALUE_DEPTH {
        return true;
    }
    for item in value.try_iter().into_iter().flatten() {
        let Some(left) = visits_left.checked_sub(1) else { break };
        *visits_left = left;
        let item =
            if value.kind() == ValueKind::Map { value.get_item(&item).unwrap_or_default() } else { item };
        if is_too_deep(&item, depth + 1, visits_left) {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use crate::{Chat, ChatTemplate};

    fn render(source: &str) -> Result<String, String> {
        let rendering = ChatTemplate::parse(source).and_then(|template| template.render(&Chat::default()));
        rendering.map_err(|error| error.to_string())
    }

    #[test]
    fn a_chain_works_up_to_the_limit_and_is_refused_beyond_it() {
        let chains = [
            ("", "1", "+1", "491"),
            ("", "'a'", "|trim", "a"),
            ("", "'a'", "~''", "a"),
            ("", "0", " or 7", "7"),
            ("not ", "1 and 5", "", "5"),
            ("- ", "1", "", "1"),
        ];
        for (before, operand, after, expected) in chains {
            let chain = |links| format!("{{{{ {}{operand}{} }}}}", before.repeat(links), after.repeat(links));
            assert_eq!(render(&chain(490)).as_deref(), Ok(expected));
            assert!(render(&chain(50_000)).unwrap_err().contains("line 1 has more than 1000 tokens"));
        }
        let branches =
            |count| format!("{{% if x %}}{}{{% else %}}a{{% endif %}}", "{% elif x %}".repeat(count));
        assert_eq!(render(&branches(1000)).as_deref(), Ok("a"));
        assert!(render(&branches(1001)).unwrap_err().contains("1000 `elif`"));
        assert!(render(&"{{ 1 }}".repeat(40_000)).unwrap_err().contains("100000 tokens"));
        assert!(render(&"a".repeat(2 << 20)).unwrap_err().contains("1 MiB"));
    }

    #[test]
    fn a_value_that_grows_without_end_is_refused() {
        let repeated = |start: &str, step: &str| {
            format!(
                "{{% set n = namespace(v={start}) %}}{{% for _ in range(999) %}}{{% set n.v = {step} %}}{{% endfor %}}"
            )
        };
        // Each level of this value holds the one below twice, so it is small in memory and vast as text.
        let doubled = "{% set v = [v, v] %}".repeat(40);
        let cases = [
            (repeated("'a'", "n.v + n.v"), "out of fuel"),
            (repeated("1", "{'a': [n.v]}"), "128 levels"),
            (repeated("1", "n"), "128 levels"),
            (format!("{{% set v = 1 %}}{doubled}{{{{ v|tojson(indent=' ' * 100000) }}}}"), "64 MiB"),
            ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(), "recursion"),
        ];
        for (source, cause) in cases {
            let error = render(&source).unwrap_err();
            assert!(error.contains(cause), "{source}: {error}");
        }
    }

    #[test]
    fn the_checks_change_no_meaning() {
        let source = "{% set a, b = 2, 'é' -%} {% set c | upper %}x{% endset %}{% if u is not defined-%} \
                      {{ -a * 3 + a ** a }} {{ u|default(b) ~ c }} {{ range(*[a])|list }} \
                      {% filter trim|upper %} y {% endfilter %}{% endif %}{% raw %}{{ a + b }}{% endraw %}";
        assert_eq!(render(source).as_deref(), Ok("-2 éX [0, 1] Y{{ a + b }}"));
    }
}
