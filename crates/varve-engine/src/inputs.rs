//! The host's part of a step: embeddings and n-gram rows.

use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use varve_device::{MAX_DECODE_ROWS, Program};
use varve_memory::{ngram_context, push_ngram_rows, read_rows};

use crate::{Error, Result};

/// The tokens of a run, after the few earlier ones that its n-grams reach back to.
#[derive(Clone, PartialEq)]
pub struct Excerpt {
    tokens: Vec<u32>,
    context: usize,
    /// The token after them, if the draft head needs each row's next one. It is a stand-in at the prompt's end.
    next: Option<u32>,
}

/// Values for some rows of a step.
#[derive(Default)]
pub struct Inputs {
    pub embeddings: Vec<f32>,
    pub ngram: Vec<f32>,
    pub next_embeddings: Vec<f32>,
}

/// Looks up a step's rows, and the prefill rows of the step after it while the devices work.
pub struct InputReader {
    program: Arc<Program>,
    ahead: Option<(Vec<Excerpt>, JoinHandle<Result<Inputs>>)>,
}

impl InputReader {
    pub fn new(program: Arc<Program>) -> Self {
        InputReader { program, ahead: None }
    }

    pub fn excerpt(&self, tokens: &[u32], rows: Range<usize>, drafts: &[u32], feeds_head: bool) -> Excerpt {
        let context = self.program.ngram_table.as_ref().map_or(0, ngram_context).min(rows.start);
        let next = feeds_head.then(|| tokens[rows.end.min(tokens.len() - 1)]);
        Excerpt { tokens: [&tokens[rows.start - context..rows.end], drafts].concat(), context, next }
    }

    /// The decode rows followed by the prefill rows.
    pub fn read(&mut self, generated: &[Excerpt], prompt: &[Excerpt]) -> Result<Inputs> {
        if prompt.is_empty() {
            return look_up(&self.program, generated);
        }
        let mut inputs = match self.ahead.take() {
            Some((expected, reader)) if expected == prompt => reader.join().map_err(|_| Error::Stopped)??,
            // A request came or went since the guess was made.
            _ => look_up(&self.program, prompt)?,
        };
        let first = look_up(&self.program, generated)?;
        inputs.embeddings.splice(..0, first.embeddings);
        inputs.ngram.splice(..0, first.ngram);
        Ok(inputs)
    }

    /// Starts on the prefill rows that the next [`Self::read`] will probably ask for.
    pub fn read_ahead(&mut self, prompt: Vec<Excerpt>) {
        if prompt.is_empty() {
            self.ahead = None;
            return;
        }
        let (program, excerpts) = (Arc::clone(&self.program), prompt.clone());
        let reader =
            thread::Builder::new().name("varve-ahead".to_owned()).spawn(move || look_up(&program, &excerpts));
        // Without the thread the rows are read when they are needed.
        self.ahead = reader.ok().map(|reader| (prompt, reader));
    }
}

pub fn embeddings<'a>(program: &Program, tokens: impl Iterator<Item = &'a u32>) -> Result<Vec<f32>> {
    let tokens: Vec<usize> = tokens.map(|&token| token as usize).collect();
    let mut values = zeros(tokens.len(), program.hidden);
    read_rows(&program.embedding.table, program.embedding.scale, &tokens, &mut values)
        .map_err(Error::system("read token embeddings from the model file"))?;
    Ok(values)
}

fn look_up(program: &Program, excerpts: &[Excerpt]) -> Result<Inputs> {
    let own_tokens = excerpts.iter().flat_map(|excerpt| &excerpt.tokens[excerpt.context..]);
    let count = own_tokens.clone().count();
    let mut inputs = Inputs { embeddings: embeddings(program, own_tokens)?, ..Inputs::default() };
    if excerpts.iter().any(|excerpt| excerpt.next.is_some()) {
        let following = excerpts
            .iter()
            .flat_map(|Excerpt { tokens, context, next }| tokens[context + 1..].iter().chain(next));
        inputs.next_embeddings = embeddings(program, following)?;
    }

    if let Some(table) = &program.ngram_table {
        let mut rows = Vec::with_capacity(count * table.head_sizes.len());
        for Excerpt { tokens, context, .. } in excerpts {
            (*context..tokens.len()).for_each(|last| push_ngram_rows(table, &tokens[..=last], &mut rows));
        }
        inputs.ngram = zeros(count, table.width());
        read_rows(&table.table, table.scale, &rows, &mut inputs.ngram)
            .map_err(Error::system("read n-gram rows from the model file"))?;
    }
    Ok(inputs)
}

/// A prompt chunk gets room for decode rows to be put in front of it without a second buffer.
fn zeros(rows: usize, width: usize) -> Vec<f32> {
    let spare = if rows > MAX_DECODE_ROWS { MAX_DECODE_ROWS } else { 0 };
    let mut values = vec![0.0; (rows + spare) * width];
    // Faults on small pages would take longer than the reads.
    varve_os::prefer_huge_pages(&mut values);
    values.truncate(rows * width);
    values
}
