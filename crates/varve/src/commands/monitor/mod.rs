//! `varve monitor`: the server's monitor in the terminal.

mod heat_map;
mod panels;

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::Rect;
use varve_server::monitor::Report;

use crate::server_client::ServerArgs;

const PERIOD: Duration = Duration::from_secs(1);
/// How long the loop waits for a key before it looks for a new report.
const KEY_POLL_TIME: Duration = Duration::from_millis(100);
/// Of the one frame that a pipe gets.
const PRINTED_AREA: Rect = Rect::new(0, 0, 110, 44);

#[derive(clap::Args)]
pub struct Args {
    /// Whose speed and experts to show [default: the model that was used last]
    model: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: &Args, command: &clap::Command) -> Result<()> {
    let client = args.server.client(command)?;
    let model = args.model.clone();
    let report = client.report(model.as_deref())?;
    if !io::stdout().is_terminal() {
        return Ok(io::stdout().write_all(as_text(&report, PRINTED_AREA).as_bytes())?);
    }
    // On a thread, so that the keys work while a server is slow to answer.
    let (sender, reports) = mpsc::channel();
    thread::spawn(move || {
        while sender.send(client.report(model.as_deref())).is_ok() {
            thread::sleep(PERIOD);
        }
    });
    let outcome = ratatui::try_init().and_then(|mut terminal| watch(&mut terminal, report, &reports));
    ratatui::restore();
    outcome.context("cannot use the terminal")
}

pub fn watch(
    terminal: &mut DefaultTerminal,
    mut report: Report,
    reports: &Receiver<Result<Report>>,
) -> io::Result<()> {
    let mut trouble = None;
    let mut is_stale = true;
    loop {
        for outcome in reports.try_iter() {
            match outcome {
                Ok(fresh) => {
                    report = fresh;
                    trouble = None;
                }
                Err(error) => trouble = Some(format!("Trying again: {error}")),
            }
            is_stale = true;
        }
        if std::mem::take(&mut is_stale) {
            terminal
                .draw(|frame| panels::draw(&report, trouble.as_deref(), frame.area(), frame.buffer_mut()))?;
        }
        if event::poll(KEY_POLL_TIME)? {
            match event::read()? {
                Event::Key(key) if matches!(key.code, KeyCode::Char('q') | KeyCode::Esc) => return Ok(()),
                Event::Key(key)
                    if (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL) =>
                {
                    return Ok(());
                }
                _ => is_stale = true,
            }
        }
    }
}

fn as_text(report: &Report, area: Rect) -> String {
    let mut buffer = Buffer::empty(area);
    panels::draw(report, None, area, &mut buffer);
    let line =
        |y| (0..area.width).map(|x| buffer[(x, y)].symbol()).collect::<String>().trim_end().to_owned() + "\n";
    (0..area.height).map(line).collect()
}

#[cfg(test)]
mod tests {
    use varve_server::monitor::{
        FinishedRequest, GpuSensors, LayerHeat, MemoryTier, MemoryUse, ModelReport, ModelState, StageReport,
    };

    use super::*;

    #[test]
    fn a_small_screen_tells_how_old_its_figures_are() {
        let model = ModelReport { state: ModelState::Loaded, idle_s: Some(600), ..ModelReport::default() };
        let request = FinishedRequest { age_s: 200_000, queued_ms: 123_456, ..FinishedRequest::default() };
        let report = Report { models: vec![model], recent: vec![request], ..Report::default() };
        let text = as_text(&report, Rect::new(0, 0, 80, 24));
        assert!(["idle for 10 min", "55 h", "123.5 s"].iter().all(|words| text.contains(words)), "{text}");
    }

    #[test]
    fn any_report_is_drawn_on_any_screen() {
        let layer = |tiers: &str, heat: &str| LayerHeat { tiers: tiers.into(), heat: heat.into() };
        let layers = vec![layer(&"vrf".repeat(170), &"09".repeat(256)), layer("", ""), layer("é?", "x")];
        let parts = vec![MemoryUse { name: "Experts".into(), bytes: u64::MAX }; 2];
        let mut report = Report {
            stages: vec![StageReport { layers, first_layer: usize::MAX, ..StageReport::default() }; 3],
            memory: vec![MemoryTier { capacity_bytes: Some(0), parts, ..MemoryTier::default() }],
            gpus: vec![GpuSensors { celsius: Some(61), ..GpuSensors::default() }],
            recent: vec![FinishedRequest::default(); 20],
            ..Report::default()
        };
        report.decode.history = vec![Some(f64::MAX), None, Some(-1.0)];
        for (width, height) in [(0, 0), (1, 1), (7, 60), (200, 3), (80, 24)] {
            for report in [&report, &Report::default()] {
                assert_eq!(as_text(report, Rect::new(0, 0, width, height)).lines().count(), height as usize);
            }
        }
        let small = as_text(&report, Rect::new(0, 0, 80, 24));
        assert!(small.matches("0 ms").count() >= 3 && small.contains("Traffic a second"), "{small}");
        let text = as_text(&report, PRINTED_AREA);
        assert!(text.contains("61 °C") && text.contains("n/a") && !text.contains("100%"), "{text}");
    }
}
