//! Defaults for flags, from `ABREAST_*` variables and from `[tool.abreast]` in `pyproject.toml`.
//!
//! Every long flag of `abreast run` is a setting of the same name. Settings become words of the
//! command line, so a flag and its setting cannot differ in what they accept.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use abreast_core::units::parse_duration;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command};
use encoding_rs::UTF_8;
use toml::{Table, Value};

use crate::launch::{DeviceOptions, Options};
use crate::{Failure, say};

const PREFIX: &str = "ABREAST_";
/// Eleven days, whose milliseconds still fit the 31 bits that sockets and `poll` take.
const LONGEST_LIMIT: Duration = Duration::from_secs(1_000_000);

/// The words to put after the name of `command`, for flags that were not `given`.
///
/// `run` and `check` take all settings. Other commands take those that choose devices.
pub fn words(command: &Command, given: &ArgMatches) -> Result<Vec<OsString>, Failure> {
    let all = flags_of::<Options>();
    let taken = if matches!(command.get_name(), "run" | "check") {
        all.clone()
    } else {
        flags_of::<DeviceOptions>()
    };
    let is_taken = |flag: &&Arg| taken.iter().any(|taken| taken.get_long() == flag.get_long());
    let flags: Vec<_> = command.get_arguments().filter(is_taken).collect();
    if flags.is_empty() {
        return Ok(vec![]);
    }
    let keys: Vec<_> = all.iter().filter_map(Arg::get_long).collect();
    warn_of_misspelt_variables(&keys);
    let project = Project::find(&env::current_dir().unwrap_or_default(), &keys)?;

    let mut words = Vec::new();
    for flag in flags {
        if given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine) {
            continue;
        }
        let key = flag.get_long().expect("only long flags are taken");
        let from_project = || project.as_ref().and_then(|project| project.setting(key));
        if let Some(setting) = from_environment(&variable(key)).or_else(from_project) {
            words.extend(setting.word(flag)?);
        }
    }
    Ok(words)
}

/// Whether `variable` turns a switch on. For a worker, which may have no `abreast run` before it.
pub fn is_on(variable: &str) -> bool {
    from_environment(variable).and_then(|setting| setting.switch()).unwrap_or(false)
}

/// The deadline that `variable` sets for one of a worker's waits, if it is set.
pub fn time_limit(variable: &str) -> Result<Option<Duration>, String> {
    let read = |Setting { value, source }| {
        // `1e3` is no duration, but it is a number.
        let number = value.trim_end_matches('s').parse().map(Duration::try_from_secs_f64);
        let limit = if let Ok(Ok(limit)) = number { Ok(limit) } else { parse_duration(&value) };
        limit.map(|limit| limit.min(LONGEST_LIMIT)).map_err(|why| format!("{source}: {why}"))
    };
    from_environment(variable).map(read).transpose()
}

fn flags_of<T: Args>() -> Vec<Arg> {
    let command = T::augment_args(Command::new("flags"));
    command.get_arguments().filter(|flag| flag.get_long().is_some()).cloned().collect()
}

/// A value, and where it was written.
struct Setting {
    value: String,
    source: String,
}

impl Setting {
    fn switch(&self) -> Option<bool> {
        match self.value.to_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        }
    }

    fn word(&self, flag: &Arg) -> Result<Option<OsString>, Failure> {
        let key = flag.get_long().expect("only long flags are taken");
        let wrong = || Failure::usage(format!("`{}` is not valid for {}", self.value, self.source));
        if !flag.get_action().takes_values() {
            return match self.switch() {
                Some(is_on) => Ok(is_on.then(|| format!("--{key}").into())),
                None => Err(wrong().cause("it is a switch: write `true` or `false`")),
            };
        }
        let word = format!("--{key}={}", self.value);
        let alone = Arg::new("value").long("value").value_parser(flag.get_value_parser().clone());
        let trial = Command::new("trial").arg(alone.value_delimiter(flag.get_value_delimiter()));
        match trial.try_get_matches_from(["trial", &format!("--value={}", self.value)]) {
            Ok(_) => Ok(Some(word.into())),
            Err(error) => Err(wrong().cause(match std::error::Error::source(&error) {
                Some(reason) => reason.to_string(),
                None => {
                    let values = flag.get_possible_values();
                    let names: Vec<_> = values.iter().map(|value| value.get_name()).collect();
                    format!("it must be `{}`", names.join("` or `"))
                }
            })),
        }
    }
}

fn variable(key: &str) -> String {
    format!("{PREFIX}{}", key.to_uppercase().replace('-', "_"))
}

fn from_environment(variable: &str) -> Option<Setting> {
    // A file of variables that was saved on Windows leaves a carriage return on each value.
    let value = env::var_os(variable)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then(|| Setting { value, source: variable.to_owned() })
}

/// Other variables have the prefix too, so only one that is close to a setting is suspect.
fn warn_of_misspelt_variables(keys: &[&str]) {
    let is_inside_a_run = env::var_os("ABREAST_GROUP_FD").is_some();
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if let Some(key) = name.strip_prefix(PREFIX).map(normalised)
            && let Some(near) = say::nearest(&key, keys.iter().copied()).map(variable)
            && near != name
            && !is_inside_a_run
        {
            say::warning(format_args!(
                "{name} is no setting, and is ignored; did you mean {near}?"
            ));
        }
    }
}

fn normalised(key: &str) -> String {
    key.to_lowercase().replace('_', "-")
}

/// The `[tool.abreast]` table of a project.
struct Project {
    file: PathBuf,
    table: Table,
}

impl Project {
    /// The nearest one in or above `folder`. Each of its keys must be among `keys`.
    fn find(folder: &Path, keys: &[&str]) -> Result<Option<Self>, Failure> {
        let files = folder.ancestors().map(|folder| folder.join("pyproject.toml"));
        let found = files.filter_map(|file| Self::read(file).transpose()).next().transpose()?;
        found.iter().try_for_each(|project| project.check(keys))?;
        Ok(found)
    }

    fn read(file: PathBuf) -> Result<Option<Self>, Failure> {
        let Ok(bytes) = fs::read(&file) else { return Ok(None) };
        let unreadable =
            || Failure::usage(format!("cannot read the settings in {}", file.display()));
        let (text, ..) = UTF_8.decode(&bytes);
        // A file that does not speak of abreast may be as it likes. One that does is never passed
        // over, even if a wrong encoding has put zeros between the letters.
        if !text.replace('\0', "").contains("abreast") {
            return Ok(None);
        }
        let mut root = text.parse::<Table>().map_err(|error| {
            let hint = "the file must be TOML, saved as UTF-8";
            unreadable().cause(say::printable(error.to_string().trim_end())).hint(hint)
        })?;
        let tools = root.get_mut("tool").and_then(Value::as_table_mut);
        match tools.and_then(|tools| tools.remove("abreast")) {
            Some(Value::Table(table)) => Ok(Some(Self { file, table })),
            Some(_) => Err(unreadable().cause("`tool.abreast` must be a table")),
            None => Ok(None),
        }
    }

    fn check(&self, keys: &[&str]) -> Result<(), Failure> {
        let mut seen = Vec::new();
        for written in self.table.keys() {
            let (key, place) = (normalised(written), self.place());
            if !keys.contains(&key.as_str()) {
                let near = say::nearest(&key, keys.iter().copied());
                let hint = match near.or((key == "n").then_some("workers")) {
                    Some(near) => format!("did you mean `{near}`?"),
                    None => format!("the keys are {}", keys.join(", ")),
                };
                return Err(
                    Failure::usage(format!("unknown key `{written}` in {place}")).hint(hint)
                );
            }
            if seen.contains(&key) {
                return Err(Failure::usage(format!("`{key}` is set twice in {place}")));
            }
            seen.push(key);
        }
        Ok(())
    }

    fn setting(&self, key: &str) -> Option<Setting> {
        let (written, value) = self.table.iter().find(|(written, _)| normalised(written) == key)?;
        Some(Setting { value: as_word(value), source: format!("`{written}` in {}", self.place()) })
    }

    fn place(&self) -> String {
        format!("[tool.abreast] of {}", self.file.display())
    }
}

fn as_word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(switch) => switch.to_string(),
        Value::Datetime(time) => time.to_string(),
        Value::Array(items) => items.iter().map(as_word).collect::<Vec<_>>().join(","),
        Value::Table(_) => "{...}".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "# Café\r\n[tool.abreast]\r\nworkers = 3\r\n";

    fn workers(bytes: &[u8]) -> Result<Option<String>, Failure> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        let project = Project::read(file.path().to_owned())?;
        Ok(project.and_then(|project| project.setting("workers")).map(|setting| setting.value))
    }

    fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes_of).collect()
    }

    #[test]
    fn settings_are_read_however_an_editor_saved_them() {
        let marked = format!("\u{feff}{TEXT}");
        for bytes in [
            TEXT.into(),
            TEXT.chars().map(|latin1| latin1 as u8).collect(),
            utf16(&marked, u16::to_le_bytes),
            utf16(&marked, u16::to_be_bytes),
            format!("\u{feff}{marked}").into(),
            marked.into(),
        ] {
            assert_eq!(workers(&bytes), Ok(Some("3".to_owned())), "{bytes:?}");
        }
    }

    #[test]
    fn an_unreadable_file_is_an_error_only_if_it_speaks_of_abreast() {
        let unmarked = |text| workers(&utf16(text, u16::to_le_bytes));
        assert!(unmarked(TEXT).unwrap_err().to_string().contains("saved as UTF-8"));
        assert_eq!(unmarked("[tool.ruff]\n"), Ok(None));
    }
}
