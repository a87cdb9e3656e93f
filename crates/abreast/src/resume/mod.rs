//! Restores a run's newest checkpoint, and saves new ones between its steps.
//!
//! The lead holds the folder's lock and writes. At each boundary the workers vote on whether to
//! save or stop, since the clock is the lead's and a signal may have reached any one of them.

mod stateful;
mod stop;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use abreast_comm::board::Activity;
use abreast_record::{Event, Phase};
pub use abreast_store::Every;
use abreast_store::{
    Checkpoint, Options, PROGRESS, Restored, Schedule, State, Store, Value, Writer,
};

pub use self::stateful::Stateful;
use self::stop::StopRequest;
use crate::draws::Generator;
use crate::launcher::Ending;
use crate::{Error, Result, Worker, check};

const GO_ON: u8 = 0;
const SAVE: u8 = 1;
const STOP: u8 = 2;

/// Where and when a run saves. By default every ten minutes, keeping the last three.
///
/// ```
/// use abreast::{Checkpoints, Every};
///
/// # let folder = tempfile::tempdir()?;
/// let train = |workers, steps| {
///     abreast::on_threads(workers, 0, |worker| {
///         let mut total = 0i64;
///         let checkpoints = Checkpoints::new(folder.path()).every(Every::Steps(2));
///         let mut run = checkpoints.resume(worker, &mut [("total", &mut total)])?;
///         while run.step() < steps {
///             total += run.step() as i64;
///             run.end_step(&[("total", &total)])?;
///         }
///         run.finish(&[("total", &total)]).map(|()| total)
///     })
/// };
/// assert_eq!(train(3, 3)?.remove(0)?, 1 + 2);
/// assert_eq!(train(2, 5)?.remove(0)?, 1 + 2 + 3 + 4);
/// # Ok::<(), abreast::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    every: Every,
    options: Options,
}

impl Checkpoints {
    /// Checkpoints in `folder`, which one run at a time may use.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let every = Every::Time(Duration::from_secs(600));
        Self { folder: folder.into(), every, options: Options::default() }
    }

    /// Sets how often to save.
    #[must_use]
    pub fn every(self, every: Every) -> Self {
        Self { every, ..self }
    }

    /// Sets how many checkpoints stay; `None` keeps all.
    #[must_use]
    pub fn keep(self, keep: Option<NonZeroUsize>) -> Self {
        Self { options: Options { keep, ..self.options }, ..self }
    }

    /// Restores `objects` and the worker's random state from the newest good checkpoint, if there
    /// is one. Any number of workers may have saved it. This is a collective.
    ///
    /// While the [`Run`] lives, SIGTERM and SIGUSR1 make it save and stop at the end of a step.
    /// Under `abreast check` it saves nothing, so that each of the check's runs starts alike.
    pub fn resume(self, worker: &Worker, objects: &mut [(&str, &mut dyn Stateful)]) -> Result<Run> {
        let mut run = Run {
            worker: worker.clone(),
            folder: self.folder.clone(),
            schedule: Schedule::new(self.every),
            writer: None,
            stop: worker.owns_process().then(StopRequest::listen),
            step: 0,
            saved: None,
            resumed_from: None,
        };
        let mut newest = None;
        let found = worker
            .leads()
            .then(|| worker.launcher().row.showing(Activity::Alone, || self.open(&mut run)));
        let path = found.transpose().map(|found| {
            newest = found.flatten();
            let path = newest.as_ref().map(|(checkpoint, _)| checkpoint.path().as_os_str());
            path.unwrap_or_default().to_owned().into_vec()
        });
        let path = worker.together(path, "opening the checkpoints")?.swap_remove(0);

        if !path.is_empty() {
            let path = PathBuf::from(OsString::from_vec(path));
            let load = || Checkpoint::open(&path)?.load();
            let state = newest.map_or_else(load, |(_, state)| Ok(state)).map_err(Error::from);
            let restored = state.and_then(|state| run.restore(&path, &state, objects));
            worker.together(restored.map(|()| Vec::new()), "restoring the checkpoint")?;
            let (step, path) = (run.step, path.display().to_string());
            worker.note(&format!("resumed from `{path}` at step {step}"));
            worker.launcher().recorder.event(Event::Resumed { step, path });
        }
        worker.launcher().row.show_step(run.step);
        Ok(run)
    }

    /// Gives `run` its writer, and finds the newest good checkpoint.
    fn open(&self, run: &mut Run) -> Result<Option<(Checkpoint, State)>> {
        let restored = if !check::is_on(&run.worker) {
            let mut store = Store::open(&self.folder, self.options)?;
            let restored = store.restore()?;
            run.writer = Some(Writer::new(store));
            restored
        } else if self.folder.exists() {
            Restored::among(&Checkpoint::list(&self.folder)?)?
        } else {
            return Ok(None);
        };
        restored.notes().iter().for_each(|line| run.worker.note(line));
        Ok(restored.newest)
    }
}

/// A run that can stop between any two steps, and go on as if it had not.
///
/// Its methods are collectives, and take the objects that [`Checkpoints::resume`] was given.
#[derive(Debug)]
pub struct Run {
    worker: Worker,
    folder: PathBuf,
    schedule: Schedule,
    writer: Option<Writer>,
    stop: Option<StopRequest>,
    step: u64,
    /// The step of the last checkpoint.
    saved: Option<u64>,
    resumed_from: Option<PathBuf>,
}

impl Run {
    /// How many steps have ended, over all starts.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The checkpoint that was restored, or `None` after a fresh start.
    pub fn resumed_from(&self) -> Option<&Path> {
        self.resumed_from.as_deref()
    }

    /// Counts a step, and starts to save `objects` if that is due. If the run has been asked to
    /// stop, it saves and returns [`Error::Suspended`].
    pub fn end_step(&mut self, objects: &[(&str, &dyn Stateful)]) -> Result<()> {
        self.step += 1;
        self.worker.launcher().row.show_step(self.step);
        let vote = self.vote().map(|vote| vec![vote]);
        let votes = self.worker.together(vote, &format!("the end of step {}", self.step))?;
        match votes.into_iter().flatten().max() {
            Some(STOP) => {
                self.save(objects, true)?;
                if let Some(stop) = self.stop.take() {
                    stop.granted();
                }
                self.worker.foresee(Ending::Suspended);
                Err(Error::Suspended { step: self.step })
            }
            Some(SAVE) => self.save(objects, false),
            _ => Ok(()),
        }
    }

    /// Saves the last step unless that has been done, and waits until it is on the disk.
    pub fn finish(mut self, objects: &[(&str, &dyn Stateful)]) -> Result<()> {
        self.save(objects, true)
    }

    fn vote(&mut self) -> Result<u8> {
        if let Some(writer) = &mut self.writer {
            writer.poll()?;
        }
        Ok(match &self.stop {
            Some(stop) if stop.is_made() => STOP,
            _ if self.worker.leads() && self.schedule.is_due(self.step) => SAVE,
            _ => GO_ON,
        })
    }

    fn save(&mut self, objects: &[(&str, &dyn Stateful)], wait: bool) -> Result<()> {
        let is_new = self.saved.replace(self.step) != Some(self.step);
        let (worker, step) = (&self.worker, self.step);
        let recorder = &worker.launcher().recorder;
        let write = |writer: &mut Writer| {
            if is_new {
                writer.save(gather_state(worker, step, objects)?)?;
                let path = self.folder.display().to_string();
                recorder.event(Event::Checkpoint { step, path });
            }
            if wait {
                writer.wait()?;
            }
            Ok(Vec::new())
        };
        let mark = recorder.begin();
        let outcome = worker.launcher().row.showing(Activity::Saving, || {
            let written = self.writer.as_mut().map_or(Ok(Vec::new()), write);
            worker.together(written, "saving a checkpoint")
        });
        recorder.end(mark, Phase::Saving);
        self.schedule.saved(step);
        outcome.map(drop)
    }

    fn restore(
        &mut self,
        path: &Path,
        state: &State,
        objects: &mut [(&str, &mut dyn Stateful)],
    ) -> Result<()> {
        let restore = |name: &str, object: &mut dyn Stateful| {
            let names = state.objects.iter().map(|(name, _)| name);
            let names: Vec<_> = names.filter(|&name| name != PROGRESS).collect();
            let saved = state.get(name).ok_or_else(|| format!("it holds only {names:?}").into());
            saved.and_then(|saved| object.restore(saved)).map_err(|why| Error::Misfit {
                checkpoint: path.to_owned(),
                object: name.to_owned(),
                why: why.to_string(),
            })
        };
        for (name, object) in objects {
            restore(name, &mut **object)?;
        }
        restore(PROGRESS, &mut *self.worker.generator())?;
        (self.step, self.saved) = (state.step, Some(state.step));
        self.schedule.saved(state.step);
        self.resumed_from = Some(path.to_owned());
        Ok(())
    }
}

/// After a fault, the launcher leaves time for the save in progress if it knows of it.
impl Drop for Run {
    fn drop(&mut self) {
        let Some(mut writer) = self.writer.take() else { return };
        if let Err(error) = self.worker.launcher().row.showing(Activity::Saving, || writer.wait()) {
            self.worker.note(&format!("the last save failed: {}", Error::from(error)));
        }
    }
}

fn gather_state(worker: &Worker, step: u64, objects: &[(&str, &dyn Stateful)]) -> Result<State> {
    let generator = *worker.generator();
    let objects = objects.iter().copied().chain([(PROGRESS, &generator as &dyn Stateful)]);
    objects.into_iter().try_fold(State::at(step), |state, (name, object)| {
        let value = object.state().map_err(|why| abreast_store::Error::Unstorable {
            what: format!("the object `{name}`"),
            why: why.to_string(),
        })?;
        Ok(state.with(name, value))
    })
}

impl Stateful for Generator {
    fn state(&self) -> Result<Value, crate::BoxError> {
        Ok(Value::dict([("seed", self.seed.cast_signed()), ("drawn", self.drawn.cast_signed())]))
    }

    fn restore(&mut self, state: &Value) -> Result<(), crate::BoxError> {
        let (Some(&Value::Int(seed)), Some(&Value::Int(drawn))) =
            (state.get("seed"), state.get("drawn"))
        else {
            return Err(format!("{state} is no random state").into());
        };
        *self = Self { seed: seed.cast_unsigned(), drawn: drawn.cast_unsigned() };
        Ok(())
    }
}
