//! A worker's membership of a group, and the collectives that it can call.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::background::Background;
use crate::cores::Cores;
use crate::element::Kernel;
use crate::lane::{BACKGROUND, FOREGROUND, Lane, Member};
use crate::parts::Parts;
use crate::process::Process;
use crate::step::Step;
use crate::{Book, Element, Error, Ledger, Pending, Reduction, Segment, Tag, moving, reducing};

/// One worker's end of a group. All workers must call the same collectives in the same order.
///
/// Dropping it leaves the group, so that whoever still waits gets [`Error::WorkerLost`].
#[derive(Debug)]
pub struct Group {
    segment: Arc<Segment>,
    member: Member,
    pid: u32,
    lane: Lane,
    background: Option<Background>,
}

impl Group {
    /// Takes the place of worker `rank` in the [`Segment`] behind `fd`, which may then be closed.
    /// It does not wait for the others.
    pub fn join(fd: BorrowedFd<'_>, rank: usize) -> Result<Group, Error> {
        let segment = Arc::new(Segment::open(fd).map_err(Error::Map)?);
        let workers = segment.workers();
        let seat = segment.seats().get(rank).ok_or(Error::NoSuchWorker { rank, workers })?;
        if seat.taken.swap(1, SeqCst) != 0 {
            return Err(Error::RankTaken { rank });
        }
        let process = Process::current().ok();
        if let Some(process) = process {
            process.sit(seat);
        }
        let member = Member { rank, process, cores: Cores::declare(&segment, rank) };
        let lane = Lane::new(Arc::clone(&segment), FOREGROUND, member);
        Ok(Group { segment, member, pid: std::process::id(), lane, background: None })
    }

    /// This worker's number, from 0.
    pub fn rank(&self) -> usize {
        self.member.rank
    }

    /// How many workers the group has.
    pub fn workers(&self) -> usize {
        self.lane.workers()
    }

    /// How many cores the workers that have joined have together, by affinity and cgroup quota.
    pub fn cores(&self) -> usize {
        self.member.cores.count(&self.segment)
    }

    /// How many workers already wait at the next collective; all the others, once one is gone.
    pub fn waiting(&self) -> usize {
        self.lane.waiting()
    }

    /// This worker's side of the meetings that are kept in `book`.
    pub fn ledger(&self, book: Arc<Book>) -> Ledger {
        Ledger::new(book, Arc::clone(&self.segment), self.rank())
    }

    /// Limits how long a collective waits for the others to come; see [`Error::TimedOut`]. By
    /// default there is no limit, as a slow worker is no error and a dead one is noticed.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.lane.timeout = timeout;
    }

    /// How long collectives have waited for the others to come, since this was last called.
    pub fn take_waited(&mut self) -> Duration {
        std::mem::take(&mut self.lane.waited)
    }

    /// Returns once all workers have called it.
    pub fn barrier<'a>(&mut self, tag: impl Into<Tag<'a>>) -> Result<(), Error> {
        self.lane()?.meet(Some(&Step::new("barrier", tag.into())))
    }

    /// Replaces each value by its sum over the workers.
    pub fn sum<'a, T: Element>(
        &mut self,
        values: &mut [T],
        tag: impl Into<Tag<'a>>,
    ) -> Result<(), Error> {
        self.reduce(&mut [values], Reduction::Sum, tag)
    }

    /// Combines each value with the other workers', in place, in all `buffers` as if they were one.
    pub fn reduce<'a, T: Element>(
        &mut self,
        buffers: &mut [impl AsMut<[T]>],
        reduction: Reduction,
        tag: impl Into<Tag<'a>>,
    ) -> Result<(), Error> {
        let (kernel, parts) = (kernel::<T>(reduction)?, parts(buffers));
        let step = Step::new(reduction.name(), tag.into()).of::<T>(parts.len() / size_of::<T>());
        reducing::reduce(self.lane()?, parts, kernel, Some(&step))
    }

    /// Starts to sum `buffers`, as if they were one. Other collectives may be called meanwhile.
    ///
    /// The sum runs on a thread if every worker says that it has a core to spare. Otherwise it is
    /// done before this returns, while the data is still in the cache. Either way the call waits
    /// for the others to make it too, and an error from it drops the buffers.
    pub fn start_sum<'a, T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        mut buffers: Vec<B>,
        spare_core: bool,
        tag: impl Into<Tag<'a>>,
    ) -> Result<Pending<Vec<B>>, Error> {
        let kernel = kernel::<T>(Reduction::Sum)?;
        let len = buffers.iter_mut().map(|buffer| buffer.as_mut().len()).sum();
        self.lane()?;
        if spare_core && self.background.is_none() {
            let lane = Lane::new(Arc::clone(&self.segment), BACKGROUND, self.member);
            self.background = Some(Background::start(lane).map_err(Error::Background)?);
        }
        self.lane.set_note(spare_core.into());
        self.lane.meet(Some(&Step::new("bucketed sum", tag.into()).of::<T>(len)))?;
        let all_have_one = (0..self.workers()).all(|rank| self.lane.note(rank) != 0);

        let sum = move |lane: &mut Lane| {
            reducing::reduce(lane, parts(&mut buffers), kernel, None)?;
            Ok(buffers)
        };
        match &self.background {
            Some(background) if all_have_one => Ok(background.run(sum)),
            _ => sum(&mut self.lane).map(Pending::over),
        }
    }

    /// Replaces `values` by those of worker `root`.
    pub fn broadcast<'a, T: Element>(
        &mut self,
        values: &mut [T],
        root: usize,
        tag: impl Into<Tag<'a>>,
    ) -> Result<(), Error> {
        if root >= self.workers() {
            return Err(Error::NoSuchWorker { rank: root, workers: self.workers() });
        }
        let step = Step::new("broadcast", tag.into()).of::<T>(values.len()).with_root(root);
        moving::broadcast(self.lane()?, cast_slice_mut(values), root, &step)
    }

    /// Joins the workers' matrices side by side, in rank order, on every worker.
    ///
    /// Worker `r` gives `rows` rows of `counts[r]` elements, which may be none. With one row this
    /// is plain concatenation; with more it joins tensors along an inner axis.
    pub fn gather<'a, T: Element>(
        &mut self,
        local: &[T],
        into: &mut [T],
        rows: usize,
        counts: &[usize],
        tag: impl Into<Tag<'a>>,
    ) -> Result<(), Error> {
        let expect = |argument, expected, found| {
            if expected == found {
                Ok(())
            } else {
                Err(Error::Length { argument, expected, found })
            }
        };
        let columns = counts.iter().fold(0, |total: usize, &count| total.saturating_add(count));
        expect("counts", self.workers(), counts.len())?;
        expect("local", rows.saturating_mul(counts[self.rank()]), local.len())?;
        expect("into", rows.saturating_mul(columns), into.len())?;

        let counts: Vec<_> = counts.iter().map(|count| count * size_of::<T>()).collect();
        let step = Step::new("gather", tag.into()).of::<T>(into.len()).with_counts(&counts);
        moving::gather(self.lane()?, cast_slice(local), cast_slice_mut(into), rows, &counts, &step)
    }

    /// Gives every worker all workers' messages, in rank order. Their lengths may differ.
    pub fn exchange<'a>(
        &mut self,
        message: &[u8],
        tag: impl Into<Tag<'a>>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        moving::exchange(self.lane()?, message, &Step::new("exchange of messages", tag.into()))
    }

    /// Goes on with the first `workers` alone. The others may then end, and can call nothing more.
    pub fn keep<'a>(&mut self, workers: usize, tag: impl Into<Tag<'a>>) -> Result<(), Error> {
        if !(1..=self.workers()).contains(&workers) {
            return Err(Error::Length {
                argument: "workers",
                expected: self.workers(),
                found: workers,
            });
        }
        self.lane()?.meet(Some(&Step::new("shedding", tag.into()).with_counts(&[workers])))?;
        if let Some(background) = &self.background {
            // Behind the sums that all have started.
            background
                .run(move |lane| {
                    lane.keep(workers);
                    Ok(())
                })
                .wait()?;
        }
        // Nothing is read after this meeting, so those who stay need not wait for the others again.
        self.lane.meet(None)?;
        self.segment.keep(workers);
        self.lane.keep(workers);
        Ok(())
    }

    fn lane(&mut self) -> Result<&mut Lane, Error> {
        if self.pid != std::process::id() {
            return Err(Error::Forked { rank: self.rank() });
        }
        if self.rank() >= self.workers() {
            return Err(Error::NoSuchWorker { rank: self.rank(), workers: self.workers() });
        }
        Ok(&mut self.lane)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.pid == std::process::id() {
            self.segment.mark_gone(self.rank());
        }
    }
}

fn kernel<T: Element>(reduction: Reduction) -> Result<Kernel, Error> {
    T::kernel(reduction).ok_or(Error::Undefined { reduction, element: T::NAME })
}

fn parts<T: Element>(buffers: &mut [impl AsMut<[T]>]) -> Parts<'_> {
    Parts::new(buffers.iter_mut().map(|buffer| cast_slice_mut(buffer.as_mut())))
}
