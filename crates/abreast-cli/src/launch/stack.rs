//! Gets the Python stack of a worker that does not answer.
//!
//! The bootstrap has `faulthandler` write it from a signal handler, which needs no GIL.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::lines::Lines;
use super::{processes, signals};
use crate::say;

const TIME_TO_ANSWER: Duration = Duration::from_secs(2);
/// The stack comes in many small writes, with nothing to mark its end.
const TIME_BETWEEN_WRITES: Duration = Duration::from_millis(100);

/// The stack of each of the worker's threads, if it can tell. A stopped worker stays stopped.
pub fn ask(pid: Pid, answers: &mut Lines) -> Option<String> {
    let is_stopped = processes::is_stopped(pid);
    let question = if is_stopped { Signal::TTOU } else { Signal::TTIN };
    if !signals::is_caught(pid, question.as_raw()) {
        return None;
    }
    answers.bytes();
    if is_stopped {
        kill_process(pid, Signal::CONT).ok()?;
    }
    kill_process(pid, question).ok()?;

    let (mut answer, asked_at) = (Vec::new(), Instant::now());
    while let Some(left) = TIME_TO_ANSWER.checked_sub(asked_at.elapsed())
        && answers.wait(if answer.is_empty() { left } else { TIME_BETWEEN_WRITES })
    {
        answer.extend(answers.bytes());
    }
    (!answer.is_empty()).then(|| say::printable(&readable(&String::from_utf8_lossy(&answer))))
}

/// Leaves out the bootstrap's frames, and adds each frame's line of source.
fn readable(dump: &str) -> String {
    let mut text = String::new();
    for line in dump.lines().filter(|line| !line.is_empty()) {
        let frame = line.strip_prefix("  File \"").and_then(|rest| rest.rsplit_once("\", line "));
        match frame {
            Some((file, _))
                if file == "<string>" || file.contains("/abreast/_commands/worker/") => {}
            Some((file, rest)) => {
                text += &format!("  {line}\n");
                text.extend(source(file, rest).map(|source| format!("      {source}\n")));
            }
            None => text += &format!("  {line}\n"),
        }
    }
    text
}

fn source(file: &str, from_number: &str) -> Option<String> {
    let number: usize = from_number.split(' ').next()?.parse().ok()?;
    let bytes = std::fs::read(file).ok()?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Some(text.lines().nth(number.checked_sub(1)?)?.trim().to_owned())
}
