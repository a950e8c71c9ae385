//! Layers by experts, two pixels to a character: the hue is where an expert lies, the brightness how hot it is.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Color;
use varve_server::monitor::{LayerHeat, StageReport};

/// Each tier's letter, and its shades of the terminal's 256 colours from cold to hot.
const HUES: [(u8, [u8; 5]); 3] =
    [(b'v', [23, 30, 36, 43, 86]), (b'r', [94, 130, 172, 214, 221]), (b'f', [52, 88, 124, 167, 203])];

pub fn draw(stages: &[StageReport], area: Rect, buffer: &mut Buffer) {
    let rows: Vec<_> =
        stages.iter().flat_map(|stage| &stage.layers).map(sorted).filter(|row| !row.is_empty()).collect();
    if rows.is_empty() {
        return;
    }
    for position in area.positions() {
        let x = usize::from(position.x - area.x);
        let y = usize::from(position.y - area.y);
        let pixel = |y: usize| {
            let row = &rows[y * rows.len() / (2 * usize::from(area.height))];
            row[x * row.len() / usize::from(area.width)]
        };
        buffer[position].set_char('▀').set_fg(colour(pixel(2 * y))).set_bg(colour(pixel(2 * y + 1)));
    }
}

/// A layer's (tier, heat) pairs by tier and then hottest first, so that a sample of them keeps the proportions.
fn sorted(layer: &LayerHeat) -> Vec<(usize, u8)> {
    let tier = |letter| HUES.iter().position(|hue| hue.0 == letter).unwrap_or(HUES.len() - 1);
    let heat = layer.heat.bytes().map(|digit| digit.saturating_sub(b'0').min(9));
    let mut experts: Vec<_> = layer.tiers.bytes().map(tier).zip(heat).collect();
    experts.sort_by_key(|&(tier, heat)| (tier, 9 - heat));
    experts
}

fn colour((tier, heat): (usize, u8)) -> Color {
    Color::Indexed(HUES[tier].1[usize::from(heat / 2)])
}
