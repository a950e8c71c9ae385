//! The two HTTP clients: one for loopback, and one that may go through a proxy.

use std::sync::OnceLock;
use std::time::Duration;

use reqwest::Url;
use reqwest::blocking::Client;
use reqwest::redirect::Policy;

use crate::address::is_local;
use crate::proxy::unusable_proxy_variable;
use crate::{Error, Result, redact_urls};

/// The longest wait for a connection or for more bytes; a download as a whole has no limit.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Each client is built on first use, because that loads the system's certificates.
#[derive(Default)]
pub(crate) struct Clients {
    /// For this computer, which is never reached through a proxy.
    local: OnceLock<reqwest::Result<Client>>,
    remote: OnceLock<reqwest::Result<Client>>,
}

impl Clients {
    pub fn for_url(&self, url: &Url) -> Result<&Client> {
        if let Some(variable) = unusable_proxy_variable(url) {
            return Err(Error::Setting(format!(
                "{variable} must be a proxy's address that starts with http://, https://, socks5://, socks5h://, \
                 socks4:// or socks4a://"
            )));
        }
        let builder = || {
            let agent = concat!("varve/", env!("CARGO_PKG_VERSION"));
            Client::builder().user_agent(agent).timeout(READ_TIMEOUT).redirect(Policy::none())
        };
        let client = if is_local(url) {
            self.local.get_or_init(|| builder().no_proxy().build())
        } else {
            self.remote.get_or_init(|| builder().build())
        };
        client.as_ref().map_err(|cause| Error::download(url.as_str(), root_cause(cause)))
    }
}

/// The outer errors of an HTTP client only say that a request failed.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| redact_urls(&error.to_string()), root_cause)
}
