//! Ends a stream of text at the first of some strings.

use std::mem;

use super::unfinished_tag;

/// Holds back text that may be the start of a stop string, so that no part of one ever shows.
#[derive(Debug, Default)]
pub struct StopStrings {
    stops: Vec<String>,
    pending: String,
}

impl StopStrings {
    /// Empty strings are left out.
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        StopStrings { stops, pending: String::new() }
    }

    /// Takes more text. Gives what is safe to show, and the stop string that follows it if one does.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.pending.push_str(text);
        // The one that ends first wins, as it would if the text came letter by letter.
        let matches = self.stops.iter().filter_map(|stop| Some((self.pending.find(stop)?, stop)));
        if let Some((at, stop)) = matches.min_by_key(|&(at, stop)| (at + stop.len(), at)) {
            self.pending.truncate(at);
            return (mem::take(&mut self.pending), Some(stop.clone()));
        }
        let settled = self.pending.len() - unfinished_tag(&self.pending, &self.stops);
        (self.pending.drain(..settled).collect(), None)
    }

    /// Gives what was held back.
    pub fn flush(&mut self) -> String {
        mem::take(&mut self.pending)
    }
}
