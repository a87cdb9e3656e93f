//! One worker of a run: who it is, and what it can do together with the others.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use abreast_comm::board::Activity;
use abreast_comm::{Element, Group, Reduction};
use abreast_record::{Event, Phase};

use crate::draws::Generator;
use crate::error::with_causes;
use crate::launcher::{self, Ending, Launcher};
use crate::{BoxError, Draws, Error, Result, Shares};

/// One of a run's workers. A clone is the same worker.
///
/// Every worker must call the same collectives in the same order. Each takes a `tag`, which says
/// in words what it is for: workers that disagree on it, or on a type or a length, all get
/// [`Error::OutOfStep`]. Those that wait for a dead one get [`Error::WorkerLost`].
#[derive(Clone, Debug)]
pub struct Worker(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    rank: usize,
    workers: usize,
    /// `None` once the worker has left.
    group: Mutex<Option<Group>>,
    generator: Mutex<Generator>,
    /// What an error of the program would come from, as it may wrap ours in any type.
    ending: Mutex<Ending>,
    launcher: Launcher,
    /// Whether the process's signals and environment are this worker's, and not a test's.
    owns_process: bool,
}

impl Worker {
    /// A worker without a `launcher` is a thread.
    pub(crate) fn new(group: Group, seed: u64, launcher: Option<Launcher>) -> Self {
        Self(Arc::new(Inner {
            rank: group.rank(),
            workers: group.workers(),
            group: Mutex::new(Some(group)),
            generator: Mutex::new(Generator { seed, drawn: 0 }),
            ending: Mutex::new(Ending::Error),
            owns_process: launcher.is_some(),
            launcher: launcher.unwrap_or_default(),
        }))
    }

    /// This worker's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many workers the run has.
    pub fn workers(&self) -> usize {
        self.0.workers
    }

    /// Whether this is worker 0, whose output is shown and which writes the checkpoints.
    pub fn leads(&self) -> bool {
        self.rank() == 0
    }

    /// Whether the launcher has leased a GPU to this worker. It is the only one that the process
    /// sees, so its ordinal is 0.
    pub fn has_gpu(&self) -> bool {
        self.launcher().has_gpu
    }

    /// The run's seed, the same on all workers. [`Checkpoints::resume`](crate::Checkpoints::resume)
    /// replaces it by the seed of the run that it continues.
    pub fn seed(&self) -> u64 {
        self.generator().seed
    }

    /// Random numbers that depend on the seed and `purpose` alone, such as `"order of epoch 3"`.
    pub fn draws(&self, purpose: &str) -> Draws {
        Draws::new(self.seed(), purpose)
    }

    /// New random numbers at each call, the same on all workers if all make the same calls. The
    /// number of calls so far is part of a checkpoint.
    pub fn fresh_draws(&self) -> Draws {
        self.generator().advance()
    }

    /// Divides `rows` rows evenly among the workers.
    pub fn shares(&self, rows: usize) -> Shares {
        Shares::even(rows, self.rank(), self.workers())
    }

    /// Returns once all workers have called it.
    pub fn barrier(&self, tag: &str) -> Result<()> {
        self.collective(0, |group| group.barrier(tag))
    }

    /// Replaces each value by its sum over the workers. All get the same bits, run after run.
    pub fn sum<T: Element>(&self, values: &mut [T], tag: &str) -> Result<()> {
        self.collective(size_of_val(values), |group| group.sum(values, tag))
    }

    /// Combines each value with the other workers', in place, in all `buffers` as if they were one.
    pub fn reduce<T: Element>(
        &self,
        buffers: &mut [impl AsMut<[T]>],
        reduction: Reduction,
        tag: &str,
    ) -> Result<()> {
        let bytes = buffers.iter_mut().map(|buffer| size_of_val(buffer.as_mut())).sum();
        self.collective(bytes, |group| group.reduce(buffers, reduction, tag))
    }

    /// Replaces `values` by those of worker `root`.
    pub fn broadcast<T: Element>(&self, values: &mut [T], root: usize, tag: &str) -> Result<()> {
        self.collective(size_of_val(values), |group| group.broadcast(values, root, tag))
    }

    /// Joins the workers' shares of a row-major array, and gives each worker the whole.
    ///
    /// `share` has the shape `[outer, rows, inner]` with this worker's rows, of which there may be
    /// none. For rows along the first axis, `outer` is 1 and `inner` is the length of a row.
    pub fn gather<T: Element>(
        &self,
        share: &[T],
        shares: &Shares,
        (outer, inner): (usize, usize),
        tag: &str,
    ) -> Result<Vec<T>> {
        let size = |rows: usize| rows.saturating_mul(inner).saturating_mul(outer);
        let (expected, found) = (size(shares.mine().len()), share.len());
        if expected != found {
            return Err(abreast_comm::Error::Length { argument: "share", expected, found }.into());
        }
        let counts: Vec<_> = shares.counts().iter().map(|n| n.saturating_mul(inner)).collect();
        let mut whole = vec![T::zeroed(); size(shares.rows())];
        let bytes = size_of_val(&whole[..]);
        self.collective(bytes, |group| group.gather(share, &mut whole, outer, &counts, tag))?;
        Ok(whole)
    }

    /// Gives every worker all workers' messages, in rank order. Their lengths may differ.
    pub fn exchange(&self, message: &[u8], tag: &str) -> Result<Vec<Vec<u8>>> {
        self.collective(message.len(), |group| group.exchange(message, tag))
    }

    /// Runs `work` on the lead while the others wait, as for a download or for writing a file. If
    /// it fails, all get [`Error::Failed`]. It must not call a collective.
    pub fn once(&self, tag: &str, work: impl FnOnce() -> Result<(), BoxError>) -> Result<()> {
        // Otherwise a worker that is still reading a file could see the lead replace it.
        self.barrier(tag)?;
        let row = &self.launcher().row;
        let done = if self.leads() { row.showing(Activity::Alone, work) } else { Ok(()) };
        let failed = |error: BoxError| Error::Failed { rank: 0, message: with_causes(&*error) };
        self.together(done.map(|()| Vec::new()).map_err(failed), tag).map(drop)
    }

    /// Tells `abreast top` and `abreast report` of a step on `samples` rows, of which this worker
    /// took `rows`. `abreast-candle` does this at each backward pass.
    pub fn count_step(&self, samples: usize, rows: usize) {
        let recorder = &self.launcher().recorder;
        recorder.trained_on(samples as u64, rows as u64);
        recorder.step();
    }

    /// Runs `load`, and counts its time as waiting for data in the run's record.
    pub fn loading<T>(&self, load: impl FnOnce() -> T) -> T {
        self.launcher().recorder.spend(Phase::Data, load)
    }

    /// Gives every worker all workers' answers. If one has failed instead, all fail.
    pub(crate) fn together(&self, answer: Result<Vec<u8>>, tag: &str) -> Result<Vec<Vec<u8>>> {
        let message = match &answer {
            Ok(answer) => [b"+", &answer[..]].concat(),
            Err(error) => format!("-{}", with_causes(error)).into_bytes(),
        };
        let messages = self.exchange(&message, tag);
        answer?;
        let read = |(rank, mut message): (usize, Vec<u8>)| match message.remove(0) {
            b'+' => Ok(message),
            _ => Err(Error::Failed { rank, message: String::from_utf8_lossy(&message).into() }),
        };
        messages?.into_iter().enumerate().map(read).collect()
    }

    fn collective<T>(
        &self,
        bytes: usize,
        call: impl FnOnce(&mut Group) -> Result<T, abreast_comm::Error>,
    ) -> Result<T> {
        let mut group = lock(&self.0.group);
        let group = group.as_mut().ok_or(Error::Left { rank: self.rank() })?;
        let recorder = &self.launcher().recorder;
        let outcome = recorder.spend(Phase::Exchange, || {
            let outcome = call(group).map_err(Error::from);
            recorder.waited(group.take_waited());
            recorder.exchanged(bytes as u64);
            outcome
        });
        self.foresee(match outcome {
            Err(Error::WorkerLost { .. }) => Ending::Echo,
            Err(Error::OutOfStep { .. }) => Ending::OutOfStep,
            _ => Ending::Error,
        });
        outcome
    }

    pub(crate) fn foresee(&self, ending: Ending) {
        *lock(&self.0.ending) = ending;
    }

    pub(crate) fn ending(&self) -> Ending {
        *lock(&self.0.ending)
    }

    pub(crate) fn generator(&self) -> MutexGuard<'_, Generator> {
        lock(&self.0.generator)
    }

    pub(crate) fn launcher(&self) -> &Launcher {
        &self.0.launcher
    }

    pub(crate) fn owns_process(&self) -> bool {
        self.0.owns_process
    }

    /// Tells the user something, once for the run.
    pub(crate) fn note(&self, line: &str) {
        if self.leads() {
            launcher::say(&format!("abreast: {line}"));
            self.launcher().recorder.event(Event::Note { message: line.to_owned() });
        }
    }

    pub(crate) fn leave(&self) {
        self.launcher().recorder.flush();
        lock(&self.0.group).take();
    }
}

/// No value here is ever half changed, so a panic elsewhere leaves it usable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
