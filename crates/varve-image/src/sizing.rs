//! How many cells an image gets.

use std::ops::RangeInclusive;

use varve_device::Grid;

/// The nearest whole cells, or the nearest within `tokens` that keep the aspect. The arithmetic is transformers'.
pub fn grid_for([width, height]: [usize; 2], cell_side: usize, tokens: &RangeInclusive<usize>) -> Grid {
    let (sides, cell) = ([height as f64, width as f64], cell_side as f64);
    let (area, pixels) = (sides[0] * sides[1], |tokens: usize| tokens as f64 * cell * cell);
    let (min_tokens, max_tokens) = (*tokens.start(), *tokens.end());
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
    // Rounding up can pass a low limit, which transformers allows. Here memory is planned by it.
    let short = rows.min(columns).min(max_tokens.isqrt());
    let long = rows.max(columns).min(max_tokens / short);
    if rows < columns { Grid { rows: short, columns: long } } else { Grid { rows: long, columns: short } }
}
