//! Horizontal bars as SVG.

const WIDTH: usize = 720;
const LINE: usize = 26;
const BARS_LEFT: usize = 200;
const MAX_BAR_LENGTH: f64 = 430.0;

/// Bars on one scale, which starts at zero.
pub struct Panel {
    pub title: &'static str,
    pub bars: Vec<(String, f64)>,
}

pub fn chart(title: &str, panels: &[Panel]) -> String {
    let heading = |text: &str| format!(r#"<text x="16" font-weight="bold">{}</text>"#, escape(text));
    let mut lines = vec![heading(title)];
    for Panel { title, bars } in panels {
        lines.extend([String::new(), heading(title)]);
        let largest = bars.iter().map(|bar| bar.1).fold(f64::MIN_POSITIVE, f64::max);
        lines.extend(bars.iter().map(|(label, value)| bar(label, *value, MAX_BAR_LENGTH * value / largest)));
    }
    let place = |(index, line)| format!("<g transform=\"translate(0 {})\">{line}</g>\n", (index + 1) * LINE);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {}\" font-family=\"sans-serif\" \
         font-size=\"14\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
        (lines.len() + 1) * LINE,
        lines.iter().enumerate().map(place).collect::<String>()
    )
}

fn bar(label: &str, value: f64, length: f64) -> String {
    let label = format!(r#"<text x="{}" text-anchor="end">{}</text>"#, BARS_LEFT - 8, escape(label));
    let bar = format!(r#"<rect x="{BARS_LEFT}" y="-14" width="{length:.1}" height="18" fill="teal"/>"#);
    format!(r#"{label}{bar}<text x="{:.1}">{value:.1}</text>"#, BARS_LEFT as f64 + length + 6.0)
}

/// XML has no way to write a control character.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_to_scale_and_a_name_stays_text() {
        let bars = vec![("a".to_owned(), 50.0), ("b".to_owned(), 200.0)];
        let svg = chart("<b>&\0", &[Panel { title: "speed", bars }]);
        for part in [">&lt;b&gt;&amp; <", r#"width="107.5""#, r#"width="430.0""#, ">200.0<"] {
            assert!(svg.contains(part), "expected {part:?} in: {svg}");
        }
    }
}
