//! The host's part of a step: token embeddings and n-gram rows, which are read from the model's file.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use varve_device::{MAX_DECODE_ROWS, Program};
use varve_memory::{IoPool, ngram_context, prefetch_rows, push_ngram_rows, read_rows};

use crate::{Error, Result};

/// The tokens that the inputs of one run of rows depend on.
#[derive(Clone, PartialEq)]
pub struct Excerpt {
    /// The few earlier tokens that the run's n-grams reach back to, and then the run's own.
    tokens: Vec<u32>,
    /// The number of those earlier tokens.
    context: usize,
    /// The token after the run, if the draft head needs each row's next token.
    next: Option<u32>,
}

impl Excerpt {
    pub fn followed_by(self, next: u32) -> Self {
        Excerpt { next: Some(next), ..self }
    }
}

/// The values that a [`Step`](varve_device::Step) takes from the host, row after row.
#[derive(Default)]
pub struct Inputs {
    pub embeddings: Vec<f32>,
    pub ngram: Vec<f32>,
    pub next_embeddings: Vec<f32>,
}

/// Reads rows of the model's two tables on the machine's I/O threads.
#[derive(Clone)]
pub struct EmbeddingReader {
    pub program: Arc<Program>,
    pub threads: IoPool,
}

impl EmbeddingReader {
    pub fn embeddings<'a>(&self, tokens: impl Iterator<Item = &'a u32>) -> Result<Vec<f32>> {
        let embedding = &self.program.embedding;
        let rows: Vec<usize> = tokens.map(|&token| token as usize).collect();
        let mut values = zeros(rows.len(), self.program.hidden);
        read_rows(&self.threads, &embedding.table, embedding.scale, &rows, &mut values)
            .map_err(Error::system("read token embeddings from the model file"))?;
        if let Some(norm) = &embedding.norm {
            for row in values.chunks_exact_mut(norm.len()) {
                let mean_square = row.iter().map(|value| value * value).sum::<f32>() / row.len() as f32;
                let factor = 1.0 / (mean_square + self.program.epsilon).sqrt();
                row.iter_mut().zip(norm.iter()).for_each(|(value, weight)| *value *= factor * weight);
            }
        }
        Ok(values)
    }

    /// Starts to fetch the n-gram rows of a token that the next step may bring: the last of `drafts`, or of `tokens` if
    /// there is no draft yet.
    pub fn prefetch_ngram_rows(&self, tokens: &[u32], drafts: &[u32]) {
        let Some(table) = &self.program.ngram_table else { return };
        let recent = &tokens[tokens.len().saturating_sub(ngram_context(table) + 1)..];
        let mut rows = Vec::new();
        push_ngram_rows(table, &[recent, drafts].concat(), &mut rows);
        prefetch_rows(&self.threads, &table.table, rows);
    }

    fn inputs(&self, excerpts: &[Excerpt]) -> Result<Inputs> {
        let own_tokens = excerpts.iter().flat_map(|excerpt| &excerpt.tokens[excerpt.context..]);
        let count = own_tokens.clone().count();
        let embeddings = || Ok((self.embeddings(own_tokens)?, self.next_embeddings(excerpts)?));
        let ngram = || self.ngram_rows(excerpts, count);
        // Decode's few rows take less time than waking a thread.
        let (embeddings, ngram): (Result<_>, _) = if count > MAX_DECODE_ROWS {
            self.threads.join(embeddings, ngram)
        } else {
            (embeddings(), ngram())
        };
        let (embeddings, next_embeddings) = embeddings?;
        Ok(Inputs { embeddings, ngram: ngram?, next_embeddings })
    }

    fn next_embeddings(&self, excerpts: &[Excerpt]) -> Result<Vec<f32>> {
        if excerpts.iter().all(|excerpt| excerpt.next.is_none()) {
            return Ok(Vec::new());
        }
        self.embeddings(
            excerpts
                .iter()
                .flat_map(|Excerpt { tokens, context, next }| tokens[context + 1..].iter().chain(next)),
        )
    }

    /// The excerpts have `count` tokens of their own.
    fn ngram_rows(&self, excerpts: &[Excerpt], count: usize) -> Result<Vec<f32>> {
        let Some(table) = &self.program.ngram_table else { return Ok(Vec::new()) };
        let mut rows = Vec::with_capacity(count * table.head_sizes.len());
        for Excerpt { tokens, context, .. } in excerpts {
            for last in *context..tokens.len() {
                push_ngram_rows(table, &tokens[..=last], &mut rows);
            }
        }
        let mut values = zeros(count, table.width());
        read_rows(&self.threads, &table.table, table.scale, &rows, &mut values)
            .map_err(Error::system("read n-gram rows from the model file"))?;
        Ok(values)
    }
}

/// A prefill chunk whose inputs are being read in the background.
struct ReadAhead {
    chunk: Vec<Excerpt>,
    result: Receiver<Result<Inputs>>,
}

/// Reads a step's inputs, and those of the next prefill chunk while the devices work.
pub struct InputReader {
    reader: EmbeddingReader,
    ahead: Option<ReadAhead>,
}

impl InputReader {
    pub fn new(reader: EmbeddingReader) -> Self {
        InputReader { reader, ahead: None }
    }

    pub fn excerpt(&self, tokens: &[u32], rows: Range<usize>, drafts: &[u32]) -> Excerpt {
        let context = self.reader.program.ngram_table.as_ref().map_or(0, ngram_context).min(rows.start);
        Excerpt { tokens: [&tokens[rows.start - context..rows.end], drafts].concat(), context, next: None }
    }

    /// The inputs of the decode rows, followed by those of the prefill rows.
    pub fn read(&mut self, decode: &[Excerpt], prefill: &[Excerpt]) -> Result<Inputs> {
        if prefill.is_empty() {
            return self.reader.inputs(decode);
        }
        let mut inputs = match self.ahead.take() {
            // The channel is closed only if the job has panicked.
            Some(ahead) if ahead.chunk == prefill => ahead.result.recv().unwrap_or(Err(Error::Stopped))?,
            // A request has come or gone since the chunk was predicted.
            _ => self.reader.inputs(prefill)?,
        };
        let decode = self.reader.inputs(decode)?;
        inputs.embeddings.splice(..0, decode.embeddings);
        inputs.ngram.splice(..0, decode.ngram);
        Ok(inputs)
    }

    /// Starts on the prefill rows that the next [`Self::read`] will probably ask for.
    pub fn read_ahead(&mut self, chunk: Vec<Excerpt>) {
        if chunk.is_empty() {
            self.ahead = None;
            return;
        }
        let reader = self.reader.clone();
        let excerpts = chunk.clone();
        let result = self.reader.threads.spawn(move || reader.inputs(&excerpts));
        self.ahead = Some(ReadAhead { chunk, result });
    }
}

/// The buffer of a prefill chunk gets spare capacity, so that decode rows can be put in front without reallocating.
fn zeros(rows: usize, width: usize) -> Vec<f32> {
    let spare = if rows > MAX_DECODE_ROWS { MAX_DECODE_ROWS } else { 0 };
    let mut values = vec![0.0; (rows + spare) * width];
    // Faults on small pages would take longer than the reads.
    varve_os::prefer_huge_pages(&mut values);
    values.truncate(rows * width);
    values
}
