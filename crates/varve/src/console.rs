//! The terminal, apart from results and the log: progress bars, and numbers for people.

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use varve_engine::Stats;

/// A bar on stderr that shows only on a terminal, and goes away when it is dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Self {
        Self::styled("{msg} {bar:30} {percent}%")
    }

    /// For transfers: also shows sizes, speed and time left.
    pub fn of_bytes() -> Self {
        Self::styled(
            "{msg} {bar:25} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left",
        )
    }

    fn styled(template: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Progress(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
    }

    pub fn show(&self, task: &'static str, done: u64, total: u64) {
        if self.0.length() != Some(total) || self.0.message() != task {
            self.0.set_position(done);
            self.0.reset_eta();
        }
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.0.set_message(task);
    }
}

/// Where the routed experts ran, as shares of all uses.
pub fn expert_routes(stats: &Stats) -> String {
    let uses = stats.total.experts;
    if uses.total() == 0 {
        return "n/a".to_owned();
    }
    let taken = uses.by_route().into_iter().filter(|&(_, count)| count > 0);
    let shares: Vec<_> = taken
        .map(|(route, count)| format!("{route} {:.1}%", 100.0 * count as f64 / uses.total() as f64))
        .collect();
    shares.join(", ")
}

/// Rounds an estimated speed to two significant digits.
pub fn roughly(rate: f64) -> String {
    if rate < 9.95 {
        return format!("{rate:.1}");
    }
    let unit = 10f64.powf((rate.log10().floor() - 1.0).max(0.0));
    HumanCount(((rate / unit).round() * unit) as u64).to_string()
}
