//! Times the vision tower, from a picture's pixels in RAM to its embeddings in RAM.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use varve_engine::{Engine, Grid, KernelTime, Picture};

const RUNS: usize = 5;

#[derive(Serialize)]
pub struct PictureReport {
    picture_tokens: usize,
    /// The median of the runs.
    picture_s: f64,
    first_picture_s: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    profile: Vec<KernelTime>,
}

/// The picture is noise, and as square as its number of tokens allows.
pub fn measure(engine: &Engine, tokens: usize, is_profiled: bool) -> Result<PictureReport> {
    let tower = engine.model().program.tower.as_ref().context("the model has no vision tower")?;
    let most = *tower.tokens.end();
    ensure!(tokens <= most, "--picture-tokens {tokens} contradicts --image-max-tokens {most}");
    let rows = (1..=tokens.isqrt()).rfind(|&rows| tokens.is_multiple_of(rows)).unwrap_or(1);
    let noise = |at: usize| ((at as u64).wrapping_pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8;
    let rgb = (0..3 * tokens * tower.cell_side().pow(2)).map(noise).collect();
    let picture = Picture::new(Grid { rows, columns: tokens / rows }, rgb);

    let mut times = [0.0; RUNS];
    for time in &mut times {
        let started = Instant::now();
        let embeddings = engine.encode(&picture)?;
        *time = started.elapsed().as_secs_f64();
        ensure!(embeddings.iter().all(|value| value.is_finite()), "the vision tower gives NaN or infinity");
    }
    if is_profiled {
        engine.set_profiling(true);
        engine.encode(&picture)?;
    }
    let first_picture_s = times[0];
    times.sort_by(f64::total_cmp);
    let profile = engine.take_profile().concat();
    Ok(PictureReport { picture_tokens: tokens, picture_s: times[RUNS / 2], first_picture_s, profile })
}

impl PictureReport {
    pub fn write(&self, out: &mut impl Write, as_json: bool) -> Result<()> {
        if as_json {
            return Ok(writeln!(out, "{}", serde_json::to_string(self)?)?);
        }
        let PictureReport { picture_tokens: tokens, picture_s: median, first_picture_s: first, .. } = self;
        writeln!(
            out,
            "a picture of {tokens} tokens: {median:.3} s (median of {RUNS}; the first took {first:.3} s)"
        )?;
        for KernelTime { name, calls, seconds, .. } in &self.profile {
            writeln!(out, "{:9.2} ms {calls:5} × {name}", 1e3 * seconds)?;
        }
        Ok(())
    }
}
