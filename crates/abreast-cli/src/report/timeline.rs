//! Throughput and each worker's steps, along one axis of time.

use std::fmt::Write;

use abreast_record::{Event, Record, Span, Summary, Times};
use maud::{Markup, html};

use super::PARTS;
use crate::figures::{self, rate, seconds, whole};
use crate::page::chart::{self, Axis, SIDE, round_step};

const MOST_COLUMNS: usize = 160;
const MOST_COLUMNS_OF_ALL: usize = 3200;

/// Steps that are drawn as one, between two times since the run's start.
struct Column {
    from: f64,
    to: f64,
    span: Span,
}

/// Something that happened at a moment.
struct Mark {
    at: f64,
    class: &'static str,
    sign: &'static str,
    text: String,
}

pub fn section(record: &Record, summary: &Summary) -> Markup {
    let x = time_axis(record, summary);
    let count = (MOST_COLUMNS_OF_ALL / summary.workers.len()).clamp(1, MOST_COLUMNS);
    let columns = |rank| columns(record, rank, (x.to - x.from) / count as f64);
    let marks = marks(record);
    let rules = html! {
        @for mark in marks.iter().filter(|mark| mark.class != "checkpoint") {
            path.mark.(mark.class) d=(format!("M{:.1} 0V{SIDE}", x.at(mark.at))) {}
        }
    };
    let mut signs: Vec<_> = marks.iter().map(|mark| (mark.class, mark.sign)).collect();
    signs.sort_unstable();
    signs.dedup();
    let unit = if summary.samples > 0 { "Samples" } else { "Steps" };
    let body = html! {
        h3 { "Throughput " span.soft { (unit.to_lowercase()) " a second" } }
        (throughput(&columns(summary.workers[0].rank), &x, summary.samples > 0, &rules))
        div.row {
            div.side {}
            div.strip.marks { @for mark in &marks {
                span.(mark.class) style={ "left:" (x.percent(mark.at)) } title=(mark.text) {
                    (mark.sign)
                }
            } }
        }
        div.many[summary.workers.len() > 8] { @for worker in &summary.workers {
            @let name = html! {
                "worker " (worker.rank)
                @if summary.straggler == Some(worker.rank) { " " b { "straggler" } }
            };
            (chart::row("lane", name, None, lane(&columns(worker.rank), &x)))
        } }
        (chart::foot("time", &x))
        (chart::foot("step", &step_axis(&columns(summary.workers[0].rank), &x)))
        (chart::legend(PARTS.into_iter().zip(Times::NAMES).chain([("starting", "starting")])))
        ul.legend.marks { @for (class, sign) in signs { li { span.(class) { (sign) } " " (class) } } }
    };
    let about = "A column is one step or a few, divided by what its time went on. Point at one for \
                 its figures.";
    crate::page::section("Step timeline", about, body)
}

/// It begins after the first step, as start-up may take longer than all the others.
fn time_axis(record: &Record, summary: &Summary) -> Axis {
    let start = record.period().0;
    let lead: Vec<_> = record.spans(summary.workers[0].rank).collect();
    let from = match lead[..] {
        [(end, first), _, ..] if first.first => end - start,
        _ => 0.0,
    };
    let ends = summary.workers.iter().filter_map(|worker| record.spans(worker.rank).next_back());
    let faults = marks(record).into_iter().filter(|mark| mark.class == "fault");
    let ends = ends.map(|(end, _)| end - start).chain(faults.map(|mark| mark.at));
    let to = ends.fold(from + 1e-3, f64::max);
    let (unit, name) = match to - from {
        ..300.0 => (1.0, "s"),
        ..18_000.0 => (60.0, "min"),
        _ => (3600.0, "h"),
    };
    let step = round_step((to - from) / unit / 9.0);
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    Axis::new(from, to, step * unit, |time| format!("{:.decimals$} {name}", time / unit))
}

/// The step that was under way at each tick.
fn step_axis(columns: &[Column], x: &Axis) -> Axis {
    let step_at = |time: f64| {
        let Column { from, to, span } = columns.iter().find(|c| c.from <= time && time < c.to)?;
        let into = (span.count as f64 * (time - from) / (to - from)) as u64;
        (!span.first).then(|| whole(span.first_step().saturating_add(into)))
    };
    let ticks = x.ticks.iter().map(|&(time, _)| (time, step_at(time).unwrap_or_default()));
    Axis { ticks: ticks.collect(), ..*x }
}

fn columns(record: &Record, rank: usize, least_width: f64) -> Vec<Column> {
    let start = record.period().0;
    let mut columns: Vec<Column> = Vec::new();
    for (end, span) in record.spans(rank) {
        let to = end - start;
        match columns.last_mut() {
            Some(last) if last.to - last.from < least_width && last.span.leads_to(span) => {
                last.span.extend(span);
                last.to = to;
            }
            _ => columns.push(Column { from: to - span.seconds.total(), to, span: span.clone() }),
        }
    }
    columns
}

fn marks(record: &Record) -> Vec<Mark> {
    let start = record.period().0;
    let mark = |entry: &abreast_record::Entry| {
        let (class, sign, text) = match &entry.event {
            Event::Fault { message, .. } => ("fault", "✕", figures::one_line(message)),
            Event::Checkpoint { step, .. } => ("checkpoint", "▲", format!("saved step {step}")),
            Event::Resumed { step, .. } => ("resumed", "●", format!("resumed at step {step}")),
            Event::Decision { why, .. } => ("decision", "◆", figures::one_line(why)),
            _ => return None,
        };
        Some(Mark { at: entry.time - start, class, sign, text })
    };
    record.happenings().into_iter().filter_map(mark).collect()
}

fn throughput(columns: &[Column], x: &Axis, of_samples: bool, rules: &Markup) -> Markup {
    let speed = |Column { span, .. }: &Column| {
        (if of_samples { span.samples } else { span.count }) as f64 / span.seconds.total().max(1e-6)
    };
    let fastest = columns.iter().map(speed).fold(1e-6, f64::max);
    let step = round_step(fastest / 4.0);
    let label = |value: f64| if step >= 1.0 { whole(value as u64) } else { rate(value) };
    let y = Axis::new(0.0, (fastest / step).ceil() * step, step, label);

    let (mut curve, mut area) = (String::new(), String::new());
    let stretches = columns.split(|column| column.span.first && columns.len() > 1);
    for stretch in stretches.filter(|stretch| !stretch.is_empty()) {
        let (first, last) = (&stretch[0], &stretch[stretch.len() - 1]);
        let middles = stretch.iter().map(|column| ((column.from + column.to) / 2.0, column));
        let points = [(first.from, first)].into_iter().chain(middles).chain([(last.to, last)]);
        let points: Vec<_> = points
            .map(|(time, column)| format!("{:.1} {:.1}", x.at(time), SIDE - y.at(speed(column))))
            .collect();
        let line = format!("M{}", points.join("L"));
        let _ = write!(area, "{line}V{SIDE}H{:.1}Z", x.at(first.from));
        curve += &line;
    }
    let shapes = html! {
        path.area.compute d=(area) {}
        path.curve.compute d=(curve) {}
        (rules)
        @for column in columns {
            @let text = format!("{}: {} a second", figures::steps(&column.span), rate(speed(column)));
            (chart::hover(x.at(column.from), x.at(column.to), &text))
        }
    };
    chart::row("plot", html! {}, Some(&y), shapes)
}

fn lane(columns: &[Column], x: &Axis) -> Markup {
    let (mut parts, mut starting) = ([const { String::new() }; PARTS.len()], String::new());
    for Column { from, to, span } in columns {
        let (left, right) = (x.at(*from), x.at(*to));
        let block = |path: &mut String, bottom: f64, top: f64| {
            let _ = write!(path, "M{left:.1} {bottom:.0}H{right:.1}V{top:.0}H{left:.1}Z");
        };
        if span.first && columns.len() > 1 {
            block(&mut starting, SIDE, 0.0);
            continue;
        }
        let mut level = SIDE;
        for (path, fraction) in parts.iter_mut().zip(span.seconds.fractions().parts()) {
            if fraction >= 0.001 {
                block(path, level, level - fraction * SIDE);
            }
            level -= fraction * SIDE;
        }
    }
    html! {
        path.starting d=(starting) {}
        @for (class, path) in PARTS.into_iter().zip(parts) { path.(class) d=(path) {} }
        @for Column { from, to, span } in columns {
            @let each = seconds(span.seconds.total() / span.count.max(1) as f64);
            @let parts = figures::time_parts(&span.seconds).join("\n");
            (chart::hover(x.at(*from), x.at(*to), &format!("{}, {each} a step\n{parts}", figures::steps(span))))
        }
    }
}
