//! Decides whether a `<` in the reasoning or the reply starts a tag that the model means as one.

use super::opening::{self, Opening};
use super::quoting::Quote;
use super::tags::{Match, Tag, literal};
use super::{AnswerOptions, AnswerParser, End, THINK_END};

/// After a tag, these suggest that a sentence speaks of it.
const SENTENCE_GOES_ON: [char; 8] = [' ', ',', '.', ':', ')', ']', '*', '"'];

/// What a `<` in the prose starts.
pub enum Markup {
    ThinkEnd,
    DoubtfulThinkEnd,
    Call(Opening),
    /// The answer ends inside the tags that open a call.
    UnfinishedCall,
    InventedResult,
}

impl AnswerParser {
    /// What the pending text starts with.
    pub(super) fn markup(&mut self, end: Option<End>) -> Match<Markup> {
        match (self.think_end(end), self.invented_result(end)) {
            (Match::None, Match::None) => self.call(end),
            (Match::None, found) | (found, _) => found,
        }
    }

    pub(super) fn may_call(&self) -> bool {
        let AnswerOptions { is_forced, calls_only_first, tools, .. } = &*self.options;
        let is_out_of_place =
            if self.is_thinking() { *is_forced } else { *calls_only_first && self.has_replied };
        !tools.is_empty() && !is_out_of_place
    }

    /// Whether the pending text starts with a `</think>` that is meant as a tag.
    fn think_end(&self, end: Option<End>) -> Match<Markup> {
        let AnswerOptions { starts_thinking, may_think, is_forced, has_grammar, .. } = *self.options;
        let quote = self.quoting.next();
        let drops_tag = (starts_thinking || may_think) && !is_forced && quote == Quote::None;
        let after = match literal(&self.pending, THINK_END) {
            _ if !self.is_thinking() && !drops_tag => return Match::None,
            Match::Whole(after) => after,
            Match::Partial if end.is_none() => return Match::Partial,
            _ => return Match::None,
        };
        // A grammar starts with the next token, so nothing can wait for later text.
        Match::Whole(match quote {
            Quote::Fence if has_grammar => return Match::None,
            Quote::Fence => Markup::DoubtfulThinkEnd,
            _ if !self.is_thinking() || self.quoting.is_line_blank() => Markup::ThinkEnd,
            Quote::None if has_grammar => Markup::ThinkEnd,
            Quote::Span if has_grammar => return Match::None,
            _ if matches!(after, "" | "\n") && end.is_none() => return Match::Partial,
            _ if after.is_empty() || after.starts_with("\n\n") => Markup::ThinkEnd,
            Quote::Span if after.starts_with('\n') => Markup::ThinkEnd,
            Quote::Span => return Match::None,
            Quote::None if !self.quoting.follows_space() && !after.starts_with(SENTENCE_GOES_ON) => {
                Markup::ThinkEnd
            }
            Quote::None => Markup::DoubtfulThinkEnd,
        })
    }

    /// Whether the pending text starts a line with a tool's result, where the model should have ended its turn.
    fn invented_result(&self, end: Option<End>) -> Match<Markup> {
        let is_tag = self.has_called && self.quoting.is_line_blank() && self.quoting.next() == Quote::None;
        match literal(&self.pending, self.options.style.markers().result_start) {
            Match::Whole(_) if is_tag => Match::Whole(Markup::InventedResult),
            Match::Partial if is_tag && end.is_none() => Match::Partial,
            _ => Match::None,
        }
    }

    /// Whether the pending text starts with a call that is meant as one.
    fn call(&mut self, end: Option<End>) -> Match<Markup> {
        let opener = self.options.style.opener();
        match self.quoting.next() {
            _ if !self.may_call() => Match::None,
            Quote::Fence => Match::None,
            Quote::Span => match Tag::read(&self.pending, end.is_some()) {
                Match::Partial if end.is_none() => Match::Partial,
                Match::Whole(tag) if tag.opens_call() => {
                    self.quoting.quote_call();
                    Match::None
                }
                _ => Match::None,
            },
            Quote::None if self.has_replied && self.is_indented_code() => Match::None,
            Quote::None => {
                let is_last = end == Some(End::StopToken);
                let is_unfinished =
                    match opening::read(&self.pending, &self.options, self.opening.is_some(), is_last) {
                        Match::Whole(opening) => return Match::Whole(Markup::Call(opening)),
                        Match::Partial if end.is_none() => return Match::Partial,
                        // The last call's closing tag lacks its slash.
                        Match::Partial
                            if self.opening.is_some() && is_last && self.pending.trim_end() == opener =>
                        {
                            self.pending.clear();
                            return Match::Partial;
                        }
                        Match::Partial if is_last => opening::is_begun(&self.pending),
                        Match::Partial => self.options.is_forced || self.pending.starts_with(opener),
                        Match::None => false,
                    };
                if is_unfinished && !self.is_thinking() {
                    Match::Whole(Markup::UnfinishedCall)
                } else {
                    Match::None
                }
            }
        }
    }

    /// Whether the pending text starts a line that Markdown shows as code.
    fn is_indented_code(&self) -> bool {
        self.space
            .rsplit_once('\n')
            .is_some_and(|(_, indent)| indent.starts_with("    ") || indent.starts_with('\t'))
    }
}
