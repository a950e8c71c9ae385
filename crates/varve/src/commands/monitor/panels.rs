//! Draws a report.

use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Paragraph, RenderDirection, Row, Sparkline, Table, Widget, Wrap};
use varve_engine::{Counters, Stats};
use varve_server::monitor::{
    Bottleneck, BottleneckKind, FinishedRequest, GpuSensors, MemoryTier, ModelReport, ModelState,
    PrefixCacheReport, QueueReport, Report, RunningRequest, Throughput, Traffic,
};

use super::heat_map;

const VRAM: Color = Color::Indexed(43);
const PCIE: Color = Color::Indexed(69);
const RAM: Color = Color::Indexed(214);
const FILE: Color = Color::Indexed(203);
const OTHERS: [Color; 3] = [Color::Indexed(103), PCIE, Color::Indexed(182)];

/// The requests' frame, their heading and three of them, which no other panel may take.
const MIN_REQUEST_LINES: u16 = 6;

pub fn draw(report: &Report, trouble: Option<&str>, area: Rect, buffer: &mut Buffer) {
    // On a narrow screen the bars make way for the figures, and the sentence needs a third line.
    let ([use_cells, memory_cells], head_height) = if area.width < 104 { ([0, 0], 4) } else { ([24, 24], 3) };
    let charts_height = if area.height < 34 { 1 } else { 6 };
    let tiers = tiers(report, use_cells);
    let hardware = hardware(report, memory_cells);
    // A short screen gives up its charts first, then the heat map, and then the memory map.
    let mut room = area.height.saturating_sub(head_height + charts_height + MIN_REQUEST_LINES);
    let [tiers_height, hardware_height] =
        [(&tiers, 1), (&hardware, report.memory.len().max(1))].map(|(lines, least)| {
            let height = Some(room.min(lines.len().min(20) as u16 + 2))
                .filter(|&height| usize::from(height) >= least + 2)
                .unwrap_or(0);
            room -= height;
            Length(height)
        });
    let map_height = if room < 6 { 0 } else { room * 2 / 3 };
    let heights = [
        Length(head_height),
        Length(charts_height),
        tiers_height,
        hardware_height,
        Length(map_height),
        Fill(1),
    ];
    let [head, charts, tiers_area, hardware_area, map, requests] = Layout::vertical(heights).areas(area);

    Paragraph::new(vec![title(report), sentence(report, trouble)])
        .wrap(Wrap { trim: true })
        .render(head, buffer);
    let [left, right] = Layout::horizontal([Fill(1); 2]).areas(charts);
    chart("Decode", &report.decode, VRAM, left, buffer);
    chart("Prefill", &report.prompt, PCIE, right, buffer);
    Paragraph::new(tiers).block(panel("Experts and caches")).render(tiers_area, buffer);
    Paragraph::new(hardware).block(panel("Memory and GPUs")).render(hardware_area, buffer);

    let legend = Line::from(vec![
        " ■ VRAM".fg(VRAM),
        " ■ RAM".fg(RAM),
        " ■ file".fg(FILE),
        ", brighter is hotter ".into(),
    ]);
    let frame = panel("Experts by layer").title(legend.right_aligned());
    heat_map::draw(&report.stages, frame.inner(map), buffer);
    frame.render(map, buffer);
    request_table(report).block(panel(&queue(&report.queue))).render(requests, buffer);
}

/// The shown model and its state, and then the others that are not simply unloaded.
fn title(report: &Report) -> Line<'static> {
    let is_shown = |model: &&ModelReport| Some(&model.name) == report.model.as_ref();
    let others = report.models.iter().filter(|it| !is_shown(it) && it.state_label() != "unloaded");
    let state = |model: &ModelReport| {
        // The sentence and the rates are then about the past.
        let idle =
            model.idle_s.filter(|&seconds| seconds >= 5).map(|it| format!(", idle for {}", duration(it)));
        let text = format!("{}: {}{}  ", model.name, model.state_label(), idle.unwrap_or_default());
        match model.state {
            ModelState::Loaded => text.into(),
            ModelState::Unloaded if model.failure.is_some() => text.fg(FILE),
            _ => text.fg(RAM),
        }
    };
    let models = report.models.iter().filter(is_shown).chain(others).map(state);
    ["varve ".bold().fg(VRAM)].into_iter().chain(models).chain(["q quits".dim()]).collect()
}

fn sentence<'a>(report: &'a Report, trouble: Option<&'a str>) -> Line<'a> {
    let Bottleneck { kind, sentence } = &report.bottleneck;
    match (trouble, kind) {
        (Some(trouble), _) => trouble.fg(FILE),
        (None, BottleneckKind::Idle | BottleneckKind::Gpu) => sentence.as_str().bold(),
        (None, _) => sentence.as_str().bold().fg(RAM),
    }
    .into()
}

fn panel(title: &str) -> Block<'static> {
    let title = format!(" {title} ").bold().not_dim();
    Block::bordered().border_type(BorderType::Rounded).border_style(Style::new().dim()).title(title)
}

fn shown<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "n/a".to_owned(), show)
}

fn rate(rate: Option<f64>) -> String {
    shown(rate, |rate| format!("{rate:.1}"))
}

fn percent(share: Option<f64>) -> String {
    shown(share.filter(|share| share.is_finite()), |share| format!("{:.0}%", 100.0 * share))
}

fn size(bytes: u64) -> String {
    let mib = bytes as f64 / f64::from(1 << 20);
    match mib {
        ..1.0 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        ..1024.0 => format!("{mib:.0} MiB"),
        _ => format!("{:.1} GiB", mib / 1024.0),
    }
}

fn duration(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        _ => format!("{} h", seconds / 3600),
    }
}

fn share(part: u64, whole: u64) -> String {
    percent(Some(part as f64 / whole as f64))
}

fn chart(title: &str, throughput: &Throughput, colour: Color, area: Rect, buffer: &mut Buffer) {
    let peak = throughput.history.iter().flatten().fold(f64::MIN_POSITIVE, |peak, &rate| peak.max(rate));
    let heights =
        throughput.history.iter().rev().map(|rate| (100.0 * (rate.unwrap_or(0.0) / peak)).ceil() as u64);
    let frame = panel(&format!("{title}: {} tok/s", rate(throughput.tok_s)));
    let bars = Sparkline::default().data(heights).max(100).direction(RenderDirection::RightToLeft);
    bars.fg(colour).render(frame.inner(area), buffer);
    frame.render(area, buffer);
}

/// Each part's cells are cut from the running sum, so that the bar has its width whatever the rounding.
fn bar(parts: impl IntoIterator<Item = (u64, Color)>, whole: f64, cells: usize) -> Vec<Span<'static>> {
    let mut sum = 0.0;
    let mut drawn = 0;
    let mut spans = Vec::new();
    for (amount, colour) in parts {
        sum += amount as f64;
        let end = ((sum / whole * cells as f64).round() as usize).clamp(drawn, cells);
        spans.push("■".repeat(end - drawn).fg(colour));
        drawn = end;
    }
    spans.push("·".repeat(cells - drawn).dim());
    spans
}

fn labelled(label: &str, spans: impl IntoIterator<Item = Span<'static>>) -> Line<'static> {
    std::iter::once(format!("{label:18}").into()).chain(spans).collect()
}

fn uses(label: &str, counters: &Counters, note: String, cells: usize) -> Line<'static> {
    let uses = counters.experts;
    let routes = [
        ("VRAM", uses.vram, VRAM),
        ("PCIe", uses.pcie, PCIE),
        ("CPU", uses.cpu, RAM),
        ("file", uses.file, FILE),
    ];
    let total: f64 = routes.iter().map(|route| route.1 as f64).sum();
    let shares = routes
        .map(|(name, count, colour)| format!(" {name} {:4}", percent(Some(count as f64 / total))).fg(colour));
    let bar = bar(routes.map(|(_, count, colour)| (count, colour)), total, cells);
    labelled(label, bar.into_iter().chain(shares).chain([note.dim()]))
}

fn tiers(report: &Report, cells: usize) -> Vec<Line<'static>> {
    let mut lines = vec![uses("Decode", &report.decode.stats.total, String::new(), cells)];
    for (index, stage) in report.stages.iter().enumerate().filter(|_| report.stages.len() > 1) {
        let counters = report.decode.stats.stages.get(index).copied().unwrap_or_default();
        let mut note = format!(" busy {}", percent(stage.busy));
        if cells > 0 {
            note += &format!(", in prefill {}", percent(stage.prompt_busy));
        }
        lines.push(uses(&format!("  Stage {index}, {}", stage.device), &counters, note, cells));
    }
    lines.push(uses("Prefill", &report.prompt.stats.total, String::new(), cells));
    lines.push(uses("Finished requests", &report.stats.total, String::new(), cells));
    let drafts = |stats: &Stats| share(stats.total.drafts.accepted, stats.total.drafts.proposed);
    let accepted =
        format!("{} now, {} in finished requests", drafts(&report.decode.stats), drafts(&report.stats));
    lines.push(labelled("Drafts accepted", [accepted.into()]));
    let PrefixCacheReport { prompt_tokens, cached_tokens, .. } = report.prefix_cache;
    let reused = format!("{} of prompt tokens, {cached_tokens} in all", share(cached_tokens, prompt_tokens));
    lines.push(labelled("Prefix reuse", [reused.into()]));
    lines.push(labelled("Traffic a second", [shown(report.traffic, traffic).into()]));
    let kv = report.decode.stats.total.kv;
    lines.extend((kv.block_reads > 0).then(|| labelled("Streamed KV", [kv.to_string().into()])));
    lines
}

fn traffic(Traffic { ram_to_vram, vram_to_ram, file_to_ram, ssd_to_ram }: Traffic) -> String {
    let (source, from_source) = ssd_to_ram.map_or(("file", file_to_ram), |bytes| ("SSD", bytes));
    let [up, down, read] = [ram_to_vram, vram_to_ram, from_source].map(|bytes| size(bytes as u64));
    format!("{source}→RAM {read}, RAM→VRAM {up}, VRAM→RAM {down}")
}

fn hardware(report: &Report, cells: usize) -> Vec<Line<'static>> {
    // The scale for a store of unknown size.
    let largest = report.memory.iter().filter_map(|store| store.capacity_bytes).max().unwrap_or(0);
    let store = |MemoryTier { name, capacity_bytes, parts }: &MemoryTier| {
        // Experts have their tier's colour here too.
        let tier = match name.as_str() {
            "RAM" => RAM,
            "SSD" => FILE,
            _ => VRAM,
        };
        let coloured = || {
            let pairs = parts.iter().zip(OTHERS.into_iter().cycle());
            pairs.map(|(part, other)| (part, if part.name.starts_with("Expert") { tier } else { other }))
        };
        let used: f64 = parts.iter().map(|part| part.bytes as f64).sum();
        let whole = used.max(capacity_bytes.unwrap_or(largest) as f64);
        let legend =
            coloured().map(|(part, colour)| format!(" {} {} ", part.name, size(part.bytes)).fg(colour));
        let label = capacity_bytes.map_or(name.clone(), |bytes| format!("{name}, {}", size(bytes)));
        labelled(
            &label,
            bar(coloured().map(|(part, colour)| (part.bytes, colour)), whole, cells)
                .into_iter()
                .chain(legend),
        )
    };
    let gpu = |gpu: &GpuSensors| {
        let [watts, limit] =
            [gpu.watts, gpu.watts_limit].map(|watts| shown(watts, |watts| format!("{watts:.0} W")));
        let heat = shown(gpu.celsius, |celsius| format!("{celsius} °C"));
        let text =
            format!("{}: load {}, power {watts} of {limit}, temperature {heat}", gpu.name, percent(gpu.load));
        labelled(&format!("GPU {}", gpu.index), [text.into()])
    };
    report.memory.iter().map(store).chain(report.gpus.iter().map(gpu)).collect()
}

fn queue(QueueReport { slots, running, waiting, pages_in_use, pages }: &QueueReport) -> String {
    let pages = share(*pages_in_use as u64, *pages as u64);
    format!("Requests: {} of {slots} running, {waiting} waiting, KV pages in use {pages}", running.len())
}

fn running_row(
    RunningRequest { prompt_tokens, read_tokens, generated_tokens }: &RunningRequest,
) -> Row<'static> {
    let phase = match read_tokens < prompt_tokens {
        true => format!("prefill, {}", share(*read_tokens as u64, *prompt_tokens as u64)),
        false => "decode".to_owned(),
    };
    let [prompt, answer] = [prompt_tokens, generated_tokens].map(usize::to_string);
    Row::new(["now", &phase, "", "", &prompt, "", "", &answer].map(str::to_owned)).fg(VRAM)
}

fn finished_row(request: &FinishedRequest) -> Row<'static> {
    let words = [duration(request.age_s), request.route.replacen("/v1/", "", 1), request.finish.clone()];
    let figures = [
        match request.queued_ms {
            milliseconds @ ..1000 => format!("{milliseconds} ms"),
            milliseconds => format!("{:.1} s", milliseconds as f64 / 1000.0),
        },
        request.prompt_tokens.to_string(),
        request.cached_tokens.to_string(),
        rate(request.prompt_tok_s),
        request.generated_tokens.to_string(),
        rate(request.decode_tok_s),
    ];
    // Nothing is known of a request that failed.
    Row::new(words.into_iter().chain(figures.into_iter().filter(|_| request.finish != "error")))
}

fn request_table(report: &Report) -> Table<'static> {
    let rows = report.queue.running.iter().map(running_row).chain(report.recent.iter().map(finished_row));
    let head =
        Row::new(["Age", "Route", "End", "Queued", "Prompt", "Cached", "tok/s", "Answer", "tok/s"]).dim();
    Table::new(rows, [6, 16, 9, 8, 6, 6, 7, 6, 6].map(Fill)).header(head)
}
