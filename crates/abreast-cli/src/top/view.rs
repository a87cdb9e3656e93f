//! Lays a snapshot out for a width. A narrower terminal loses the least telling columns first.

use abreast_core::units::format_size;
use abreast_record::{Times, WorkerSummary};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;

use super::devices::Device;
use super::snapshot::{Live, Snapshot};
use crate::figures::{self, one_line, seconds, whole};
use crate::runs::{Run, State};
use crate::say;

/// The parts of `Times`. Each has a sign of its own, so that a bar reads without colour.
const PARTS: [(&str, &str, Color); 7] = [
    ("compute", "█", Color::Blue),
    ("exchange", "▓", Color::Magenta),
    ("data", "▒", Color::Cyan),
    ("wait", "░", Color::Red),
    ("whole", "▄", Color::Yellow),
    ("save", "▁", Color::Gray),
    ("own", "▀", Color::Green),
];
const STRAGGLER: &str = " ◀ straggler";
const LONGEST_BAR: usize = 50;
/// From this width each part has a column of figures, beside the bar.
const WIDE: usize = 110;
/// Below this width the figures are all that there is room for.
const NARROW: usize = 60;

/// Draws the snapshot, and brings `scroll` back within it.
pub fn draw(frame: &mut Frame<'_>, snapshot: &Snapshot, scroll: &mut u16) {
    let (width, lines) = (frame.area().width.into(), lines(snapshot, frame.area().width.into()));
    let mut foot = if snapshot.running.is_empty() { vec![] } else { legend(width) };
    let areas = [Constraint::Fill(1), Constraint::Length(foot.len() as u16 + 1)];
    let [body, bottom] = Layout::vertical(areas).areas(frame.area());
    let hidden = u16::try_from(lines.len()).unwrap_or(u16::MAX).saturating_sub(body.height);
    *scroll = (*scroll).min(hidden);
    foot.push(if hidden > 0 { "q quit  ↑↓ scroll" } else { "q quit" }.dim().into());
    frame.render_widget(Paragraph::new(lines).scroll((*scroll, 0)), body);
    frame.render_widget(Paragraph::new(foot), bottom);
}

/// The same, as plain text.
pub fn text(snapshot: &Snapshot, width: u16) -> String {
    let mut lines = lines(snapshot, width.into());
    if !snapshot.running.is_empty() {
        lines.push(Line::default());
        lines.extend(legend(width.into()));
    }
    let lines: Vec<_> = lines.iter().map(|line| line.to_string().trim_end().to_owned()).collect();
    lines.join("\n")
}

fn lines(snapshot: &Snapshot, width: usize) -> Vec<Line<'static>> {
    let about =
        format!("  {}  {}", say::count(snapshot.running.len(), "run"), one_line(&snapshot.host));
    let mut lines = vec!["abreast top".bold() + about.dim(), Line::default()];
    lines.extend(snapshot.devices.iter().map(|each| device(each, width)));
    if snapshot.running.is_empty() {
        lines.extend([Line::default(), "No run is going on.".into()]);
    }
    for live in &snapshot.running {
        lines.push(Line::default());
        lines.extend(running(live, snapshot.now, width));
    }
    if !snapshot.ended.is_empty() {
        lines.extend([Line::default(), "Ended".dim().into()]);
        lines.extend(snapshot.ended.iter().map(|run| ended(run, snapshot.now, width)));
    }
    lines
}

fn device(device: &Device, width: usize) -> Line<'static> {
    let mut line = Line::from(format!("{:<6}", device.id).bold());
    if width >= WIDE {
        line += format!(" {:<24.24}", one_line(&device.name)).into();
    }
    let gauge = |line: &mut Line<'_>, fraction: f64| {
        let filled = (fraction.clamp(0.0, 1.0) * 10.0).round() as usize;
        if width >= NARROW {
            line.extend([" ".into(), "━".repeat(filled).green(), "╌".repeat(10 - filled).dim()]);
        }
    };
    if let Some(busy) = device.busy {
        gauge(&mut line, f64::from(busy) / 100.0);
        line += format!(" {busy:>3}% ").into();
    }
    if let (Some(used), Some(total)) = (device.memory_used, device.memory_total) {
        gauge(&mut line, used as f64 / total.max(1) as f64);
        line += format!(" {:>8} of {:<8}", format_size(used), format_size(total)).into();
    }
    line + format!(" {}", one_line(&device.status)).dim()
}

fn running(Live { run, summary, quiet }: &Live, now: f64, width: usize) -> Vec<Line<'static>> {
    let mut facts: Vec<Span<'_>> = vec![one_line(&run.crew()).into()];
    facts.push(format!("for {}", seconds(now - run.record.period().0)).into());
    facts.push(match (summary, quiet) {
        (_, Some(quiet)) => format!("no step for {}", seconds(*quiet)).yellow().bold(),
        (Some(summary), None) => figures::speed(summary).green(),
        (None, None) => "no step yet".yellow(),
    });
    let faults = run.faults();
    facts.extend((faults > 0).then(|| say::count(faults, "fault").red()));
    facts.push(run.name().dim());

    let mut lines = vec![one_line(run.start().command).bold().into()];
    lines.extend(flow(facts, width));
    if let Some(summary) = summary {
        lines.push(heading(width).dim().into());
        let is_straggler = |each: &WorkerSummary| summary.straggler == Some(each.rank);
        lines.extend(summary.workers.iter().map(|each| worker(each, is_straggler(each), width)));
    }
    lines
}

fn figures_of(width: usize, [rank, step, share, memory]: [&str; 4]) -> String {
    match width {
        ..NARROW => format!("{rank:>2.2} {step:>7} {share:>5} {memory:>8} "),
        _ => format!("{rank:>6} {step:>9} {share:>6} {memory:>9}  "),
    }
}

fn heading(width: usize) -> String {
    let worker = if width < NARROW { "#" } else { "worker" };
    let names = PARTS.map(|(name, ..)| format!("{name:>5} "));
    figures_of(width, [worker, "step", "share", "memory"])
        + &if width >= WIDE { names.concat() + " time" } else { "time".to_owned() }
}

fn worker(worker: &WorkerSummary, is_straggler: bool, width: usize) -> Line<'static> {
    let memory = format_size(worker.total.device_memory.unwrap_or(worker.total.memory));
    let (rank, share) = (worker.rank.to_string(), figures::share(worker.share));
    let mut text = figures_of(width, [&rank, &whole(worker.step), &share, &memory]);
    if width >= WIDE {
        for ((name, ..), percent) in PARTS.into_iter().zip(worker.time.percents()) {
            text += &format!("{percent:>0$}% ", name.len().max(5) - 1);
        }
        text.push(' ');
    }
    let mark = if width < NARROW { " ◀" } else { STRAGGLER };
    let room = width.saturating_sub(text.len() + mark.chars().count()).min(LONGEST_BAR);
    let mut line = Line::from(if is_straggler { text.bold() } else { text.into() });
    line.extend(bar(&worker.time, room));
    line.extend(is_straggler.then(|| mark.red().bold()));
    line
}

fn bar(fractions: &Times, cells: usize) -> Vec<Span<'static>> {
    let (mut reached, mut drawn) = (0.0, 0);
    let part = |((_, sign, colour), fraction): ((&str, &str, Color), f64)| {
        reached += fraction;
        let end = ((reached * cells as f64).round() as usize).clamp(drawn, cells);
        sign.repeat(end - std::mem::replace(&mut drawn, end)).fg(colour)
    };
    PARTS.into_iter().zip(fractions.parts()).map(part).collect()
}

fn ended(run: &Run, now: f64, width: usize) -> Line<'static> {
    let colour = match run.state {
        State::Finished => Color::Green,
        State::Running | State::Stopped => Color::Yellow,
        State::Failed | State::Killed => Color::Red,
    };
    let ago = format!(" {:>8} ago ", seconds((now - run.record.period().1).round().max(1.0)));
    let name = if width < NARROW { String::new() } else { format!(" {}  ", run.name()) };
    format!("{:<8}", run.state.word()).fg(colour)
        + (ago + &name).dim()
        + Span::from(one_line(run.start().command))
}

fn legend(width: usize) -> Vec<Line<'static>> {
    let names = if width >= WIDE { Times::NAMES } else { PARTS.map(|(name, ..)| name) };
    let parts = PARTS.into_iter().zip(names);
    let mut items: Vec<_> =
        parts.map(|((_, sign, colour), name)| format!("{sign} {name}").fg(colour)).collect();
    items.extend((width < NARROW).then(|| STRAGGLER.trim_start().red()));
    flow(items, width)
}

/// Sets items side by side, on as many lines as they need.
fn flow(items: Vec<Span<'static>>, width: usize) -> Vec<Line<'static>> {
    let mut lines: Vec<Line<'_>> = Vec::new();
    for item in items {
        match lines.last_mut() {
            Some(line) if line.width() + 2 + item.width() <= width => {
                line.extend(["  ".into(), item])
            }
            _ => lines.push(item.into()),
        }
    }
    lines
}
