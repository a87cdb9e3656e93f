//! Sizes and durations, read as people type them and written back for people to read.
//!
//! `bytesize` and `humantime` know the units. Each is asked for the worth of one unit and not of
//! the whole text, as they refuse or cut short numbers such as `1,5`, `0.123h` and `1.2G`.

use std::time::Duration;

use bytesize::ByteSize;
use regex_lite::Regex;

/// Text that is no size or duration.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` is not {wanted}: {reason}; write it like {examples}")]
pub struct UnitError {
    text: String,
    wanted: &'static str,
    reason: String,
    examples: &'static str,
}

/// Reads a number of bytes, such as `10G`, `10 GiB`, `1.5gb` or `4096`.
///
/// `G`, `Gi` and `GiB` are powers of 1024, as in `du` and Slurm; `GB` is a power of 1000.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let read = || {
        let [(number, unit)] = &terms(text)?[..] else {
            return Err("it has more than one number".to_owned());
        };
        let scale = bytes_in(unit).ok_or_else(|| format!("`{unit}` is no unit of size"))?;
        let bytes = (number * scale as f64).round();
        if bytes < u64::MAX as f64 { Ok(bytes as u64) } else { Err("it is too large".to_owned()) }
    };
    read().map_err(|reason| UnitError {
        text: text.to_owned(),
        wanted: "a size",
        reason,
        examples: "`512MiB` or `10G`",
    })
}

/// Reads a length of time, such as `90s`, `1.5h`, `10 min`, `1h30m` or `1:30:00`.
///
/// A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let seconds = if text.contains(':') { clock_seconds(text) } else { summed_seconds(text) };
    seconds
        .and_then(|s| Duration::try_from_secs_f64(s).map_err(|_| "it is too long".to_owned()))
        .map_err(|reason| UnitError {
            text: text.to_owned(),
            wanted: "a duration",
            reason,
            examples: "`90s`, `10min` or `1.5h`",
        })
}

/// Writes a size in about three digits: `512 B`, `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() as usize / 10;
    format!("{} {}", rounded(bytes as f64 / 1024_f64.powi(power as i32)), UNITS[power])
}

/// Writes a duration in about three digits: `40 ms`, `2.5 s`, `38 min`.
pub fn format_duration(duration: Duration) -> String {
    let (number, unit) = match duration.as_secs_f64() {
        s if s < 1.0 => (s * 1e3, "ms"),
        s if s < 120.0 => (s, "s"),
        s if s < 7200.0 => (s / 60.0, "min"),
        s => (s / 3600.0, "h"),
    };
    format!("{} {unit}", rounded(number))
}

fn rounded(number: f64) -> f64 {
    if number < 100.0 { (number * 10.0).round() / 10.0 } else { number.round() }
}

fn bytes_in(unit: &str) -> Option<u64> {
    let symbol = match unit.trim_end_matches('s') {
        "byte" => "b",
        "kilobyte" | "megabyte" | "gigabyte" | "terabyte" | "petabyte" => &format!("{unit:.1}b"),
        "kibibyte" | "mebibyte" | "gibibyte" | "tebibyte" | "pebibyte" => &format!("{unit:.1}ib"),
        // To `bytesize`, a letter alone is a power of 1000.
        _ if unit.len() == 1 && unit != "b" => &format!("{unit}ib"),
        _ => unit,
    };
    format!("1{symbol}").parse().ok().map(|ByteSize(bytes)| bytes)
}

fn summed_seconds(text: &str) -> Result<f64, String> {
    let terms = terms(text)?;
    let in_seconds = |(number, unit): &(f64, String)| match unit.as_str() {
        "" if terms.len() == 1 => Ok(*number),
        "" => Err(format!("{number} has no unit")),
        "ms" | "msec" | "millisecond" | "milliseconds" => Ok(number / 1e3),
        _ => humantime::parse_duration(&format!("1{unit}"))
            .map(|one| number * one.as_secs_f64())
            .map_err(|_| format!("`{unit}` is no unit of time")),
    };
    terms.iter().map(in_seconds).sum()
}

fn clock_seconds(text: &str) -> Result<f64, String> {
    let fields: Vec<_> = text.trim_matches(is_blank).split(':').collect();
    match fields.len() {
        2 => Err("it could be hours and minutes, or minutes and seconds".to_owned()),
        3 => fields.into_iter().try_fold(0.0, |sum, field| Ok(sum * 60.0 + number(field)?)),
        _ => Err("it is not hours:minutes:seconds".to_owned()),
    }
}

/// Splits text into numbers, each with the unit that follows it, in lower case.
fn terms(text: &str) -> Result<Vec<(f64, String)>, String> {
    let text = text.replace(is_blank, " ").to_lowercase();
    if text.trim().starts_with('-') {
        return Err("it is negative".to_owned());
    }
    let term = Regex::new("([0-9+.,_]*) *([^0-9+.,_ ]*)[ ,]*").expect("the pattern is valid");
    let terms = term.captures_iter(text.trim().trim_end_matches('.'));
    terms.map(|term| Ok((number(&term[1])?, term[2].to_owned()))).collect()
}

/// Reads `1.5`, `1,5` or `10_000`, but not `1,500`, whose value depends on the writer's country.
fn number(digits: &str) -> Result<f64, String> {
    if digits.rsplit_once(',').is_some_and(|(_, after)| after.len() == 3) {
        return Err(format!("the comma in {digits} could mark thousands or a fraction"));
    }
    match digits.replace('_', "").replace(',', ".").parse::<f64>() {
        Ok(number) if number.is_finite() && number >= 0.0 => Ok(number),
        _ => Err("a number is missing".to_owned()),
    }
}

fn is_blank(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}'
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Released spellings: none may be dropped, or change its value.
    const SIZES: &[(u64, &[&str])] = &[
        (0, &["0", "0G", "0.4"]),
        (4096, &["4096", "4096b", "4096 Byte", "4_096 bytes", "4096.", "4096,", "4095.5", "+4k"]),
        (1 << 10, &["1K", "1Ki", "1KiB", "1 kibibyte"]),
        (1 << 20, &["1M", "1Mi", "1MiB", "1 mebibyte"]),
        (1 << 30, &["1G", "1Gi", "1GiB", "1 gibibyte"]),
        (1 << 40, &["1T", "1Ti", "1TiB", "1 tebibyte"]),
        (1 << 50, &["1P", "1Pi", "1PiB", "1 pebibyte"]),
        (10_u64.pow(3), &["1kB", "1 kilobyte"]),
        (10_u64.pow(6), &["1MB", "1 megabyte"]),
        (10_u64.pow(9), &["1GB", "1 gigabyte"]),
        (10_u64.pow(12), &["1TB", "1 terabyte"]),
        (10_u64.pow(15), &["1PB", "1 petabyte"]),
        (10 << 30, &["10g", "10240 MiB", "10.G", "10 G.", "\u{feff}10\u{a0}gibibytes\r\n"]),
        (1 << 29, &[".5G", ",5G", "0,50 G", "0,5000G", "0.500G"]),
        (1_500_000_000, &["1.5GB", "1,5 gb", "1500 megabytes", "1_500_000_000"]),
        (1_288_490_189, &["1.2G"]),
        (15 << 60, &["15360P"]),
    ];

    /// Likewise, in milliseconds.
    const DURATIONS: &[(u64, &[&str])] = &[
        (0, &["0", "0s", "0:0:0", "0.0000000001s"]),
        (250, &["250ms", "250 msec", "250 millisecond", "250 Milliseconds", ".25", "0,25s"]),
        (2000, &["2", "2.", "+2", "2s", "2 sec", "2 secs", "2 second", "2 SECONDS", "2_000ms"]),
        (120_000, &["2m", "2M", "2 min", "2 mins", "2 minute", "\u{feff}2\u{a0}minutes\r\n"]),
        (7_200_000, &["2h", "2 hr", "2 hrs", "2 hour", "2 hours", "1h 1h"]),
        (129_600_000, &["1.5d", "1 day 12h", "1,5 days", "36:00:00"]),
        (5_400_000, &["1.5h", "90 Min.", "1h30m", "30m1h", "1h+30m", "1h.5h", "0.5h 60m"]),
        (5_400_000, &["1 hour, 30 minutes", "1h,30m,", "1:30:00", "0:90:0", " 1.5:0:0\r"]),
        (442_800, &["0.123h"]),
        (1500, &["0:00:01.5", "0:00:01,5"]),
    ];

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for &(bytes, spellings) in SIZES {
            for text in spellings {
                assert_eq!(parse_size(text), Ok(bytes), "{text}");
            }
        }
    }

    #[test]
    fn durations_are_read_as_people_type_them() {
        for &(millis, spellings) in DURATIONS {
            for text in spellings {
                assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
            }
        }
    }

    #[test]
    fn sizes_and_durations_are_written_in_about_three_digits() {
        let sizes = [0, 512, 1536, 10 << 30, 123_456_789].map(format_size);
        assert_eq!(sizes, ["0 B", "512 B", "1.5 KiB", "10 GiB", "118 MiB"]);
        let durations = [0.04, 2.54, 119.0, 2280.0, 9000.0].map(Duration::from_secs_f64);
        assert_eq!(durations.map(format_duration), ["40 ms", "2.5 s", "119 s", "38 min", "2.5 h"]);
    }

    #[test]
    fn what_is_wrong_or_ambiguous_is_refused_with_the_reason() {
        let size = |text| parse_size(text).unwrap_err().to_string();
        let duration = |text| parse_duration(text).unwrap_err().to_string();
        assert!(size("").contains("a number is missing"));
        assert!(size("-1G").contains("negative"));
        assert!(size("10 gigs").contains("`gigs` is no unit of size"));
        assert!(size("10s").contains("`s` is no unit of size"));
        assert!(size("1 500M").contains("more than one number"));
        assert!(size("1,500M").contains("thousands or a fraction"));
        assert!(size("99999P").contains("too large"));
        assert!(duration("1:30").contains("hours and minutes, or"));
        assert!(duration("1h30").contains("30 has no unit"));
        assert!(duration("10 parsecs").contains("`parsecs` is no unit of time"));
        assert!(duration("999999999999999d").contains("too long"));
        assert!(duration("nan").contains("a number is missing"));
    }

    proptest! {
        #[test]
        fn a_written_size_reads_back_within_rounding(bytes in 0_u64..1 << 55) {
            let read = parse_size(&format_size(bytes)).unwrap();
            prop_assert!(read.abs_diff(bytes) <= bytes / 19);
        }

        #[test]
        fn no_text_panics(text in "[0-9a-zµ:.,_+ -]{0,12}") {
            prop_assert!(parse_size(&text).is_err() || text.contains(char::is_numeric));
            prop_assert!(parse_duration(&text).is_err() || text.contains(char::is_numeric));
        }
    }
}
