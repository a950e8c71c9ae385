//! The proxy that a request passes through, for error messages. The HTTP client finds it by the same rules.
//!
//! Only the variable's name is ever shown, because a malformed address can put its password where a host would be.

use std::env;

use hyper_util::client::proxy::matcher::Matcher;
use reqwest::Url;

use crate::address::is_local;

/// Names the proxy for `url`, if there is one.
pub(crate) fn proxy_for(url: &Url) -> Option<String> {
    let name =
        || proxy_variable(url).map_or("the system's proxy".into(), |name| format!("the proxy in {name}"));
    intercepts(&Matcher::from_system(), url).then(name)
}

/// The variable that should name the proxy for `url`, if the HTTP client cannot parse it and would connect directly.
pub(crate) fn unusable_proxy_variable(url: &Url) -> Option<String> {
    let name = proxy_variable(url)?;
    let exceptions = set_variable("no_proxy").and_then(|name| env::var(name).ok()).unwrap_or_default();
    let any_proxy = Matcher::builder().all("http://proxy.invalid").no(exceptions).build();
    (intercepts(&any_proxy, url) && proxy_for(url).is_none()).then_some(name)
}

fn intercepts(matcher: &Matcher, url: &Url) -> bool {
    !is_local(url) && url.as_str().parse().is_ok_and(|uri| matcher.intercept(&uri).is_some())
}

fn proxy_variable(url: &Url) -> Option<String> {
    set_variable(&format!("{}_proxy", url.scheme())).or_else(|| set_variable("all_proxy"))
}

/// `name` in the letter case in which it is set. Upper case wins.
fn set_variable(name: &str) -> Option<String> {
    let is_set = |name: &String| env::var_os(name).is_some_and(|value| !value.is_empty());
    [name.to_uppercase(), name.to_owned()].into_iter().find(is_set)
}
