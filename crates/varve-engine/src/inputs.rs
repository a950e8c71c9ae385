//! The host's part of a step: embeddings and n-gram rows.

use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use varve_device::{MAX_GENERATED_ROWS, Program};
use varve_memory::{ngram_context, push_ngram_rows, read_rows};

use crate::{Error, Result};

/// The tokens of a run, after the few earlier ones that its n-grams reach back to.
#[derive(Clone, PartialEq)]
pub struct Excerpt {
    tokens: Vec<u32>,
    context: usize,
}

/// Values for some rows of a step.
#[derive(Default)]
pub struct Inputs {
    pub embeddings: Vec<f32>,
    pub ngram: Vec<f32>,
}

/// Looks up a step's rows, and the prompt rows of the step after it while the devices work.
pub struct InputReader {
    program: Arc<Program>,
    ahead: Option<(Vec<Excerpt>, JoinHandle<Result<Inputs>>)>,
}

impl InputReader {
    pub fn new(program: Arc<Program>) -> Self {
        InputReader { program, ahead: None }
    }

    pub fn excerpt(&self, tokens: &[u32], rows: Range<usize>) -> Excerpt {
        let context = self.program.ngram_table.as_ref().map_or(0, ngram_context).min(rows.start);
        Excerpt { tokens: tokens[rows.start - context..rows.end].to_vec(), context }
    }

    /// The generated rows followed by the prompt rows.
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

    /// Starts on the prompt rows that the next [`Self::read`] will probably ask for.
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

fn look_up(program: &Program, excerpts: &[Excerpt]) -> Result<Inputs> {
    let own_tokens = excerpts.iter().flat_map(|excerpt| &excerpt.tokens[excerpt.context..]);
    let tokens: Vec<usize> = own_tokens.map(|&token| token as usize).collect();
    let mut inputs = Inputs { embeddings: zeros(tokens.len(), program.hidden), ngram: Vec::new() };
    read_rows(&program.embedding.table, program.embedding.scale, &tokens, &mut inputs.embeddings)
        .map_err(Error::system("read token embeddings from the model file"))?;

    if let Some(table) = &program.ngram_table {
        let mut rows = Vec::with_capacity(tokens.len() * table.head_sizes.len());
        for Excerpt { tokens, context } in excerpts {
            (*context..tokens.len()).for_each(|last| push_ngram_rows(table, &tokens[..=last], &mut rows));
        }
        inputs.ngram = zeros(tokens.len(), table.width());
        read_rows(&table.table, table.scale, &rows, &mut inputs.ngram)
            .map_err(Error::system("read n-gram rows from the model file"))?;
    }
    Ok(inputs)
}

/// A prompt chunk gets room for generated rows to be put in front of it without a second buffer.
fn zeros(rows: usize, width: usize) -> Vec<f32> {
    let spare = if rows > MAX_GENERATED_ROWS { MAX_GENERATED_ROWS } else { 0 };
    let mut values = vec![0.0; (rows + spare) * width];
    values.truncate(rows * width);
    values
}
