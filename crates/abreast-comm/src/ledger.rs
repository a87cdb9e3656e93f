//! Meetings that a worker may stay away from, at which one does a job for all who have come for it.
//!
//! A meeting is known by its place in the script, by how often that has been reached since the last
//! collective, and by which collective that was. Nobody waits for a worker that has gone on to a
//! collective or has ended, and nobody waits for ever. Whoever comes late finds the result, so a
//! job is done once however the workers arrive.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::bytes_of;
use xxhash_rust::xxh3::xxh3_64;

use crate::book::{Book, Entry, Pages, Word};
use crate::lane::FOREGROUND;
use crate::process::Process;
use crate::segment::Segment;

const SPIN: Duration = Duration::from_micros(250);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// Looking for dead workers reads `/proc`, which a short wait is spared.
const PATROL: Duration = Duration::from_millis(100);
/// What is left of a worker's patience, until the next collective, once it has waited in vain.
const IMPATIENCE: Duration = Duration::from_millis(20);
/// The least patience at a *common* site, which is one that all workers have come to before.
const AT_COMMON_SITES: Duration = Duration::from_secs(10);
const MOST_COMMON_SITES: usize = 1 << 16;
const REMEMBERED: usize = 16;

/// How a worker takes part in a meeting.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The one worker that may act. With `None`, the lowest of those who come for the job.
    pub actor: Option<usize>,
    /// Whether the actor waits for the others, who may still be looking at what it will change.
    pub gathers: bool,
    /// How long to wait for a worker that has neither come nor gone on.
    pub patience: Duration,
    /// Whether the script may send workers down paths of their own. If not, the lead's is the one.
    pub may_diverge: bool,
}

/// One worker's stay at one meeting.
#[derive(Debug)]
pub struct Visit {
    site: u64,
    is_common: bool,
    meeting: u64,
    job: u64,
    key: u64,
    terms: Terms,
    since: Instant,
}

impl Visit {
    /// Passes the time between two looks.
    pub fn pause(&self) {
        match self.since.elapsed() {
            waited if waited < SPIN => std::thread::yield_now(),
            waited => std::thread::sleep(LONGEST_NAP.min(waited / 8)),
        }
    }
}

/// What a meeting means for one worker.
#[derive(Debug, PartialEq, Eq)]
pub enum Turn {
    /// It does the job, and must then [post](Ledger::post) the result.
    Act {
        /// Whether every worker has come for this job.
        is_unanimous: bool,
    },
    /// Another has done it.
    Take {
        /// That one's rank.
        actor: usize,
        /// What it has posted.
        value: [u64; 2],
        /// As the actor was told.
        is_unanimous: bool,
    },
    /// The worker that was to act has not.
    Missed,
    /// The worker that was acting has died.
    Lost(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Whereabouts {
    /// It has come, for this job.
    Here(u64),
    Away,
    Awaited,
}

/// One worker's side of the meetings. Get it from [`Group::ledger`](crate::Group::ledger).
#[derive(Debug)]
pub struct Ledger {
    book: Arc<Book>,
    segment: Arc<Segment>,
    rank: usize,
    process: Option<Process>,
    epoch: u64,
    reached: HashMap<u64, u64>,
    attended: VecDeque<u64>,
    common: HashSet<u64>,
    is_impatient: bool,
}

impl Ledger {
    pub(crate) fn new(book: Arc<Book>, segment: Arc<Segment>, rank: usize) -> Self {
        let (process, (reached, attended, common)) = (Process::current().ok(), Default::default());
        Self {
            book,
            segment,
            rank,
            process,
            epoch: 0,
            reached,
            attended,
            common,
            is_impatient: false,
        }
    }

    /// How many workers there still are.
    pub fn workers(&self) -> usize {
        self.segment.members().len()
    }

    /// Whether a worker has ended. It reads `/proc`.
    pub fn has_ended(&self, rank: usize) -> bool {
        let is_dead = |own: Process| own.sees_dead(&self.segment.seats()[rank]);
        self.segment.first_gone() == Some(rank) || self.process.is_some_and(is_dead)
    }

    /// Comes to the next meeting at `site`. Workers that name the same `job` share one result.
    pub fn arrive(&mut self, site: u64, job: u64, terms: Terms) -> Visit {
        if self.epoch != self.collectives_of(self.rank) {
            (self.epoch, self.is_impatient) = (self.collectives_of(self.rank), false);
            self.reached.clear();
        }
        let count = *self.reached.entry(site).and_modify(|count| *count += 1).or_default();
        let meeting = xxh3_64(bytes_of(&[self.epoch, site, count]));
        self.attended.truncate(REMEMBERED);
        self.attended.push_front(meeting);

        let pages = self.book.lock();
        let place = &pages.places[self.rank];
        if terms.gathers {
            let [latest, earlier] = &place.visits;
            earlier.iter().zip(latest).for_each(|(old, new)| old.set(new.get()));
            latest.iter().zip([meeting, job]).for_each(|(word, value)| word.set(value));
        }
        place.waits_at.set(if terms.patience > PATROL { meeting } else { 0 });
        let (is_common, key) =
            (terms.may_diverge && self.common.contains(&site), xxh3_64(bytes_of(&[meeting, job])));
        place.is_common.set(is_common.into());
        place.waits_for.set(key);
        Visit { site, is_common, meeting, job, key, terms, since: Instant::now() }
    }

    /// This worker's turn, or `None` if it must [pause](Visit::pause) and look again.
    pub fn look(&mut self, visit: &Visit) -> Option<Turn> {
        let waited = visit.since.elapsed();
        let patience = visit.terms.patience;
        let is_overdue = match () {
            () if visit.is_common => waited >= patience.max(AT_COMMON_SITES),
            () if self.is_impatient => waited >= patience.min(IMPATIENCE),
            () => waited >= patience,
        };
        let suspects = waited >= PATROL || self.segment.first_gone().is_some();
        let ended: Vec<_> =
            (0..self.workers()).filter(|&r| suspects && self.has_ended(r)).collect();
        let pages = self.book.lock();
        let turn = match pages.find(visit.key, self.epoch) {
            Some(entry) => self.result_in(entry, &ended)?,
            None => {
                let turn = self.claim(&pages, visit, &ended, is_overdue)?;
                self.is_impatient |= is_overdue && patience > PATROL;
                turn
            }
        };
        pages.places[self.rank].waits_at.set(0);
        let is_unanimous = matches!(
            turn,
            Turn::Act { is_unanimous: true } | Turn::Take { is_unanimous: true, .. }
        );
        if is_unanimous && self.common.len() < MOST_COMMON_SITES {
            self.common.insert(visit.site);
        }
        Some(turn)
    }

    /// Leaves a meeting without having had a turn.
    pub fn withdraw(&self) {
        let pages = self.book.lock();
        pages.places[self.rank].visits[0][0].set(0);
        pages.places[self.rank].waits_at.set(0);
    }

    /// Tells the others what came of the job.
    pub fn post(&self, visit: &Visit, value: [u64; 2]) {
        if let Some(entry) = self.book.lock().find(visit.key, self.epoch) {
            entry.value.iter().zip(value).for_each(|(word, value)| word.set(value));
            entry.is_posted.set(1);
        }
    }

    /// Stores bytes, and returns the value to post for them.
    pub fn write(&self, bytes: &[u8]) -> io::Result<[u64; 2]> {
        self.book.write(bytes)
    }

    /// The bytes behind a value of [`Self::write`].
    pub fn read(&self, value: [u64; 2]) -> io::Result<Vec<u8>> {
        self.book.read(value)
    }

    fn result_in(&self, entry: &Entry, ended: &[usize]) -> Option<Turn> {
        let actor = entry.actor.get() as usize;
        if entry.is_posted.get() == 0 {
            let has_gone_on = self.collectives_of(actor) > self.epoch;
            return ended
                .contains(&actor)
                .then_some(Turn::Lost(actor))
                .or(has_gone_on.then_some(Turn::Missed));
        }
        entry.unread.set(entry.unread.get() - 1);
        let (value, is_unanimous) =
            (entry.value.each_ref().map(Word::get), entry.is_unanimous.get() != 0);
        Some(Turn::Take { actor, value, is_unanimous })
    }

    fn claim(
        &self,
        pages: &Pages,
        visit: &Visit,
        ended: &[usize],
        is_overdue: bool,
    ) -> Option<Turn> {
        let with_it = Whereabouts::Here(visit.job);
        let of = |rank| match self.whereabouts(pages, visit, rank) {
            _ if ended.contains(&rank) => Whereabouts::Away,
            Whereabouts::Awaited if is_overdue => Whereabouts::Away,
            found => found,
        };
        let is_coming = |rank| [with_it, Whereabouts::Awaited].contains(&of(rank));
        match visit.terms.actor {
            Some(actor) if actor != self.rank => {
                return (!is_coming(actor)).then_some(Turn::Missed);
            }
            None if (0..self.rank).any(is_coming) => return None,
            _ => {}
        }
        let others = || (0..self.workers()).filter(|&rank| rank != self.rank);
        let room = pages.room(visit.key, self.epoch);
        // With no room, it has run far ahead of someone who has yet to read the results.
        if (visit.terms.gathers || room.is_err()) && others().any(|r| of(r) == Whereabouts::Awaited)
        {
            return None;
        }
        let (Ok(entry) | Err(entry)) = room;
        entry.key.set(visit.key);
        entry.epoch.set(self.epoch);
        entry.unread.set(others().count() as u64);
        entry.serial.set(pages.entries_made.add(1));
        entry.actor.set(self.rank as u64);
        entry.is_posted.set(0);
        let is_unanimous = visit.terms.gathers && others().all(|rank| of(rank) == with_it);
        entry.is_unanimous.set(is_unanimous.into());
        Some(Turn::Act { is_unanimous })
    }

    fn whereabouts(&self, pages: &Pages, visit: &Visit, rank: usize) -> Whereabouts {
        let place = &pages.places[rank];
        let waits_at = place.waits_at.get();
        // Of two that wait for each other at different meetings, one must go first: the one that is
        // likelier to be at a meeting of its own.
        let is_later = (place.is_common.get() != 0, rank) > (visit.is_common, self.rank);
        let is_elsewhere = is_later
            && waits_at != 0
            && !self.attended.contains(&waits_at)
            && pages.find(place.waits_for.get(), self.epoch).is_none();
        match place.visits.iter().find(|[meeting, _]| meeting.get() == visit.meeting) {
            _ if self.collectives_of(rank) > self.epoch => Whereabouts::Away,
            Some([_, job]) => Whereabouts::Here(job.get()),
            None if is_elsewhere => Whereabouts::Away,
            None => Whereabouts::Awaited,
        }
    }

    fn collectives_of(&self, rank: usize) -> u64 {
        self.segment.arrivals(rank).latest(FOREGROUND)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;
    use crate::Group;

    const JOB: Terms =
        Terms { actor: None, gathers: true, patience: Duration::from_secs(20), may_diverge: true };

    /// What each of three workers makes of `script`. All stay until a last collective.
    fn on_three<T: Send>(script: impl Fn(&mut Ledger, &mut Group) -> T + Sync) -> Vec<T> {
        let (segment, book) = (Segment::create(3).unwrap(), Arc::new(Book::create().unwrap()));
        let worker = |rank| {
            let mut group = Group::join(segment.as_fd(), rank).unwrap();
            let result = script(&mut group.ledger(Arc::clone(&book)), &mut group);
            group.barrier("the end").unwrap();
            result
        };
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|rank| scope.spawn(move || worker(rank)));
            threads.map(|thread| thread.join().unwrap()).into()
        })
    }

    /// Each job that is done gives the next number.
    fn meet(ledger: &mut Ledger, site: u64, job: u64, terms: Terms, done: &AtomicU64) -> u64 {
        let visit = ledger.arrive(site, job, terms);
        loop {
            match ledger.look(&visit) {
                None => visit.pause(),
                Some(Turn::Take { value, .. }) => return value[0],
                Some(Turn::Act { .. }) => {
                    let number = done.fetch_add(1, SeqCst);
                    ledger.post(&visit, [number, 0]);
                    return number;
                }
                Some(other) => panic!("{other:?}"),
            }
        }
    }

    #[test]
    fn more_jobs_than_the_table_holds_are_each_done_once() {
        for (gathers, count) in [(true, 2_000), (false, 40_000)] {
            let (done, terms) = (AtomicU64::new(0), Terms { gathers, ..JOB });
            let all_in_order = on_three(|ledger, _| {
                (0..count).all(|number| meet(ledger, number % 3, 0, terms, &done) == number)
            });
            assert_eq!(all_in_order, [true; 3]);
        }
    }

    #[test]
    fn jobs_that_only_some_reach_keep_nobody_waiting() {
        let done = AtomicU64::new(0);
        let shared = on_three(|ledger, group| {
            let rank = group.rank() as u64;
            let rounds = (0..30).map(|round| {
                if round % 3 == rank {
                    meet(ledger, 1, 0, JOB, &done);
                }
                let number = meet(ledger, 2, 0, JOB, &done);
                group.barrier("a step").unwrap();
                meet(ledger, 3, rank, JOB, &done);
                number
            });
            rounds.collect::<Vec<_>>()
        });
        assert!(shared[0] == shared[1] && shared[0] == shared[2]);
        assert_eq!(done.load(SeqCst), 30 * (1 + 1 + 3));
    }

    #[test]
    fn whoever_comes_late_finds_the_result() {
        let (done, hasty) = (AtomicU64::new(0), Terms { patience: Duration::ZERO, ..JOB });
        let numbers = on_three(|ledger, group| {
            while group.rank() == 2 && done.load(SeqCst) == 0 {
                std::thread::yield_now();
            }
            meet(ledger, 1, 0, hasty, &done)
        });
        assert_eq!(numbers, [0; 3]);
    }

    #[test]
    fn bytes_are_kept_while_others_come_and_go() {
        let book = Book::create().unwrap();
        let other = Book::open(&book.ticket().unwrap()).unwrap();
        for round in 1..8 {
            let values = [round, 9].map(|byte| book.write(&vec![byte; 6 << 20]).unwrap());
            assert!(other.read(values[0]).unwrap() == vec![round; 6 << 20]);
        }
    }
}
