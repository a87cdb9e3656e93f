//! A run's figures in words, alike in the closing lines, the live view and the report.

use std::time::Duration;

use abreast_core::units::format_duration;
use abreast_record::{Record, Span, Summary, Times};

use crate::say;

/// A whole number in groups of three digits: `12,800`.
pub fn whole(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", whole(thousands), number % 1000),
    }
}

/// A rate in at least three digits: `0.0421`, `31.4`, `2,010`.
pub fn rate(number: f64) -> String {
    if number >= 99.95 || number <= 0.0 {
        return whole(number.round() as u64);
    }
    format!("{number:.*}", (2.0 - number.log10().floor()).min(6.0) as usize)
}

/// A duration, down to microseconds.
pub fn seconds(seconds: f64) -> String {
    match Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX) {
        brief if brief < Duration::from_millis(1) => format!("{} µs", brief.as_micros()),
        duration => format_duration(duration),
    }
}

/// `31.4 steps/s, 2,010 samples/s`, without the samples if the program counted none.
pub fn speed(summary: &Summary) -> String {
    let steps = format!("{} steps/s", rate(summary.steps_per_second));
    match summary.samples {
        0 => steps,
        _ => format!("{steps}, {} samples/s", rate(summary.samples_per_second)),
    }
}

/// `step 7`, or `steps 7 to 12`.
pub fn steps(span: &Span) -> String {
    match span.count {
        ..=1 => format!("step {}", whole(span.step)),
        _ => format!("steps {} to {}", whole(span.first_step()), whole(span.step)),
    }
}

/// A worker's share of the rows, or a dash.
pub fn share(fraction: Option<f64>) -> String {
    fraction.map_or("-".to_owned(), |fraction| format!("{:.0}%", 100.0 * fraction))
}

/// `compute 71%` and so on, each with its place in [`Times::parts`].
///
/// Saving and abreast's own time are there only if any was recorded.
pub fn placed_time_parts(times: &Times) -> impl Iterator<Item = (usize, String)> {
    const ALWAYS_SHOWN: usize = 5;
    let (parts, percents) = (times.parts(), times.percents());
    let shown = (0..parts.len()).filter(move |&at| at < ALWAYS_SHOWN || parts[at] > 0.0);
    shown.map(move |at| (at, format!("{} {}%", Times::NAMES[at], percents[at])))
}

/// The same, without their places.
pub fn time_parts(times: &Times) -> Vec<String> {
    placed_time_parts(times).map(|(_, words)| words).collect()
}

/// With a capital and a full stop.
pub fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters).chain(['.']).collect()
}

/// Text from a script on one line, with nothing that a terminal would obey or reorder.
pub fn one_line(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    say::printable(text).replace(['\n', '\t'], " ").replace(reorders, "")
}

/// The steps, where the time went, and the change that would help most.
pub fn closing_lines(record: &Record, summary: &Summary) -> [String; 3] {
    let (start, end) = record.period();
    let steps =
        format!("{} step{}", whole(summary.steps), if summary.steps == 1 { "" } else { "s" });
    // The rates are of this time alone.
    let stepping = summary.workers[0].total.seconds.total();
    let [all, rest, stepping] = [end - start, end - start - stepping, stepping].map(seconds);
    [
        format!("{steps} in {all}: {rest} to start and finish, {stepping} at {}", speed(summary)),
        format!("time: {}", time_parts(&summary.time).join(", ")),
        format!("to go faster: {}", one_line(&summary.advice(record).text)),
    ]
}

#[cfg(test)]
mod tests {
    use abreast_record::{Entry, Event};

    use super::*;

    #[test]
    fn the_closing_line_adds_up() {
        let steps = |time, count, compute| {
            let seconds = Times { compute, ..Times::default() };
            let span = Span { count, first: count == 1, seconds, ..Span::default() };
            Entry { event: Event::Steps(span), time }
        };
        let record = Record {
            launcher: [0.0, 10.0]
                .map(|time| Entry { event: Event::Log { version: 1 }, time })
                .into(),
            workers: [(0, vec![steps(5.0, 1, 3.0), steps(9.0, 2000, 4.0)])].into(),
            skipped: 0,
        };
        let [line, ..] = closing_lines(&record, &Summary::of(&record).unwrap());
        assert_eq!(line, "2,001 steps in 10 s: 6 s to start and finish, 4 s at 500 steps/s");
    }

    #[test]
    fn numbers_keep_three_digits_and_group_thousands() {
        let rates = [0.0, 0.04213, 3.0, 31.44, 99.99, 1_002_010.4].map(rate);
        assert_eq!(rates, ["0", "0.0421", "3.00", "31.4", "100", "1,002,010"]);
    }

    #[test]
    fn a_line_from_a_script_cannot_steer_the_terminal() {
        assert_eq!(one_line("a\x1b[2Jb\x1b]0;title\x07c\nd\u{9b}\u{202e}e"), "abc de");
    }
}
