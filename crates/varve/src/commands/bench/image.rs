//! Times the vision encoder, from an image's pixels in RAM to its embeddings in RAM.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use varve_engine::{Engine, Grid, Image, KernelTime};

const RUNS: usize = 5;

#[derive(Serialize)]
pub struct ImageReport {
    #[serde(rename = "picture_tokens")]
    image_tokens: usize,
    /// The median of the runs.
    #[serde(rename = "picture_s")]
    image_s: f64,
    #[serde(rename = "first_picture_s")]
    first_image_s: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    profile: Vec<KernelTime>,
}

/// The image is noise, and as square as its number of tokens allows.
pub fn measure(engine: &Engine, tokens: usize, is_profiled: bool) -> Result<ImageReport> {
    let vision_encoder =
        engine.model().program.vision_encoder.as_ref().context("the model has no vision encoder")?;
    let most = *vision_encoder.tokens.end();
    ensure!(tokens <= most, "--picture-tokens {tokens} contradicts --image-max-tokens {most}");
    let rows = (1..=tokens.isqrt()).rfind(|&rows| tokens.is_multiple_of(rows)).unwrap_or(1);
    let noise = |at: usize| ((at as u64).wrapping_pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8;
    let rgb = (0..3 * tokens * vision_encoder.cell_side().pow(2)).map(noise).collect();
    let image = Image::new(Grid { rows, columns: tokens / rows }, rgb);

    let mut times = [0.0; RUNS];
    for time in &mut times {
        let started = Instant::now();
        let embeddings = engine.encode(&image)?;
        *time = started.elapsed().as_secs_f64();
        ensure!(embeddings.iter().all(|value| value.is_finite()), "the vision encoder gives NaN or infinity");
    }
    if is_profiled {
        engine.set_profiling(true);
        engine.encode(&image)?;
    }
    let first_image_s = times[0];
    times.sort_by(f64::total_cmp);
    let profile = engine.take_profile().concat();
    Ok(ImageReport { image_tokens: tokens, image_s: times[RUNS / 2], first_image_s, profile })
}

impl ImageReport {
    pub fn write(&self, out: &mut impl Write, as_json: bool) -> Result<()> {
        if as_json {
            return Ok(writeln!(out, "{}", serde_json::to_string(self)?)?);
        }
        let ImageReport { image_tokens: tokens, image_s: median, first_image_s: first, .. } = self;
        writeln!(
            out,
            "an image of {tokens} tokens: {median:.3} s (median of {RUNS}; the first took {first:.3} s)"
        )?;
        for KernelTime { name, calls, seconds, .. } in &self.profile {
            writeln!(out, "{:9.2} ms {calls:5} × {name}", 1e3 * seconds)?;
        }
        Ok(())
    }
}
