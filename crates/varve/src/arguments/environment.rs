//! An empty environment variable counts as unset, as compose files and service units often leave them.

use std::env;

use clap::{Arg, Command};

/// Removes the empty variables, so that the libraries that read proxies, certificates and folders agree with varve.
/// Returns `command` without the values that its flags took from them.
///
/// This must run before any work is started.
pub fn unset_empty_variables(command: &Command) -> Command {
    let mut removed = Vec::new();
    for (name, value) in env::vars_os() {
        // To a GPU driver an empty list of visible devices means none, and no list means all.
        let is_device_list = name.as_encoded_bytes().ends_with(b"_VISIBLE_DEVICES");
        if value.is_empty() && !is_device_list && !name.as_encoded_bytes().contains(&b'=') {
            // SAFETY: no foreign library is loaded yet, and Rust's own access to the environment takes a lock.
            unsafe { env::remove_var(&name) };
            removed.push(name);
        }
    }
    // Clap keeps the value that a variable had when its flag was defined.
    let forget_if_removed = move |arg: Arg| match arg.get_env() {
        Some(name) if removed.iter().any(|removed| removed == name) => arg.env(None),
        _ => arg,
    };
    command.clone().mut_subcommands(|verb| verb.mut_args(&forget_if_removed))
}
