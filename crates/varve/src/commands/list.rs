//! `varve list`: the catalogue and what has been pulled, with what fits this PC.

use std::io::{self, Write};

use anyhow::Result;
use varve_hub::{Entry, Held, catalogue};

use crate::loading;
use crate::machine::Machine;

pub fn run() -> Result<()> {
    Ok(write!(io::stdout(), "{}", table(&Machine::survey()?)?)?)
}

pub fn table(machine: &Machine) -> Result<String> {
    let held = loading::store()?.list();
    let is_unlisted = |entry: &&Entry| catalogue().iter().all(|listed| listed.name != entry.name);
    let entries = catalogue().iter().chain(held.iter().map(|held| &held.entry).filter(is_unlisted));
    let row = |entry: &Entry| {
        let (state, bytes) = match held.iter().find(|held| held.entry.name == entry.name) {
            Some(Held { path: Some(_), bytes, .. }) => ("pulled".into(), *bytes),
            Some(Held { bytes, .. }) => (
                format!("{:.0}%", 100.0 * *bytes as f64 / entry.download_bytes().max(1) as f64),
                entry.download_bytes(),
            ),
            None => (String::new(), entry.download_bytes()),
        };
        [
            entry.name.clone(),
            format!("{:.1} GB", bytes as f64 / 1e9),
            state,
            machine.verdict(entry),
            entry.summary.clone(),
        ]
    };
    let heading = ["NAME", "SIZE", "STATE", "ON THIS PC", "WHAT"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(entries.map(row)).collect();
    let width = rows.iter().map(|row| row[0].len()).max().unwrap_or(0);
    let line = |[name, size, state, verdict, summary]: &[String; 5]| {
        format!("{name:width$}  {size:>8}  {state:6}  {verdict:19}  {summary}").trim_end().to_owned() + "\n"
    };
    Ok(format!("This PC: {machine}\n\n{}", rows.iter().map(line).collect::<String>()))
}
