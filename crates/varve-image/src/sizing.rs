//! How many cells an image gets.

use std::ops::RangeInclusive;

use varve_device::Grid;

/// Rounds an image to whole cells, and scales it with its aspect ratio kept if the count is outside `tokens`. The
/// arithmetic is that of transformers' `smart_resize`.
pub fn grid_for([width, height]: [usize; 2], cell_side: usize, tokens: &RangeInclusive<usize>) -> Grid {
    let sides = [height as f64, width as f64];
    let cell = cell_side as f64;
    let area = sides[0] * sides[1];
    let pixels = |tokens: usize| tokens as f64 * cell * cell;
    let min_tokens = *tokens.start();
    let max_tokens = *tokens.end();
    let nearest = sides.map(|side| (side / cell).round_ties_even() as usize);
    let [rows, columns] = match nearest[0] * nearest[1] {
        cells if cells > max_tokens => {
            sides.map(|side| ((side / (area / pixels(max_tokens)).sqrt() / cell) as usize).max(1))
        }
        cells if cells < min_tokens => {
            sides.map(|side| (side * (pixels(min_tokens) / area).sqrt() / cell).ceil() as usize)
        }
        _ => nearest,
    };
    // Rounding up can exceed a small `max_tokens`. transformers allows that, but here memory is planned for the limit.
    let short = rows.min(columns).min(max_tokens.isqrt());
    let long = rows.max(columns).min(max_tokens / short);
    if rows < columns { Grid { rows: short, columns: long } } else { Grid { rows: long, columns: short } }
}
