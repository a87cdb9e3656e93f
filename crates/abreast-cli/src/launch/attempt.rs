//! One attempt at a run: the loop that turns I/O into events, and the supervisor's actions into I/O.

use std::time::{Duration, Instant};

use abreast_comm::board::Doing;
use abreast_core::message::Message;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal};
use signal_hook::consts::{SIGCONT, SIGKILL, SIGSTOP};

use super::crew::Crew;
use super::ending::Ending;
use super::event::{Event, Status};
use super::keeper::News;
use super::lines::Lines;
use super::logs::Logs;
use super::signals::Signals;
use super::supervisor::{Action, Supervisor};
use super::watchdog::{Alarm, Sighting, Watchdog};
use super::{processes, stack, terminal};
use crate::{Exit, Failure, say};

/// Exits, signals and messages wake the loop at once. Only deadlines and the board need this.
const TICK: Duration = Duration::from_millis(200);
/// For a helper of a finished script, such as a `tee`, to finish too.
const LINGER: Duration = Duration::from_secs(1);

pub struct Attempt<'a> {
    crew: Crew,
    supervisor: Supervisor,
    watchdog: Watchdog,
    signals: &'a mut Signals,
    logs: &'a mut Logs,
    /// The workers' process group.
    group: Option<Pid>,
    clock: Clock,
}

impl<'a> Attempt<'a> {
    pub fn new(
        crew: Crew,
        hang_timeout: Option<Duration>,
        signals: &'a mut Signals,
        logs: &'a mut Logs,
    ) -> Self {
        logs.start_attempt();
        let supervisor = Supervisor::new(crew.members.len());
        let watchdog = Watchdog::new(hang_timeout);
        Self { crew, supervisor, watchdog, signals, logs, group: None, clock: Clock::start() }
    }

    /// Supervises until the end. No process of the attempt is left when this returns.
    pub fn run(mut self) -> Result<Ending, Failure> {
        let modes = terminal::Modes::save();
        let mut next_tick = TICK;
        while !self.supervisor.is_over() {
            self.wait();
            let mut events = self.gather()?;
            if self.clock.now() >= next_tick {
                next_tick = self.clock.now() + TICK;
                events.extend(self.tick());
            }
            events.into_iter().for_each(|event| self.handle(event));
            self.pass_streams();
        }
        self.handle(Event::Tick { doing: self.crew.board.read() });
        let ending = self.supervisor.ending();
        if matches!(ending, Ending::Finished { .. }) {
            self.linger();
        }
        self.pass_streams();
        drop(self.crew);
        if !matches!(ending, Ending::Finished { exit: Exit::SUCCESS, .. }) {
            modes.restore();
        }
        Ok(ending)
    }

    fn wait(&self) {
        let pipes = self.crew.members.iter().flat_map(|m| m.output.iter().chain([&m.messages]));
        let sources = pipes.chain([&self.crew.keeper.news]).filter_map(Lines::source);
        let sources = sources.chain([self.signals.source()]);
        let readable = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        let mut waits: Vec<_> = readable.chain(self.crew.relay.waits()).collect();
        // An interruption is as good as a wake-up.
        let _ = poll(&mut waits, Timespec::try_from(TICK).ok().as_ref());
    }

    fn gather(&mut self) -> Result<Vec<Event>, Failure> {
        // The news is read first, so that all that a worker said before its exit is there to read.
        // Signals come next, as one that has reached the whole job explains those exits.
        let mut exits = Vec::new();
        let mut events = Vec::new();
        for news in self.crew.keeper.news.messages() {
            match news {
                News::Started { rank, pid } => events.push(self.started(rank, pid)),
                News::NotStarted { why } => return Err(Failure::new(why)),
                News::Reaped { pid, status } => exits.push((Pid::from_raw(pid), status)),
            }
        }
        events.extend(self.signals.pending().into_iter().map(|signal| Event::Signalled { signal }));
        for rank in 0..self.crew.members.len() {
            for message in self.crew.members[rank].messages.messages() {
                events.push(match message {
                    Message::Forked { pid } => self.started(rank, pid),
                    Message::Failing(report) => Event::Failing { rank, report },
                });
            }
        }
        if self.crew.keeper.news.source().is_none() {
            if self.group.is_none() {
                return Err(Failure::new(
                    "its keeper process ended before it had started a worker",
                ));
            }
            // Whoever was left has died with the keeper.
            exits.extend(self.crew.members.iter().map(|m| (m.pid, Status::Signal(SIGKILL))));
        }
        for (pid, status) in exits {
            let mut members = self.crew.members.iter();
            if let Some(rank) = members.position(|member| pid.is_some() && member.pid == pid) {
                self.crew.members[rank].pid = None;
                events.push(Event::Exited { rank, status });
            }
        }
        Ok(events)
    }

    fn started(&mut self, rank: usize, pid: i32) -> Event {
        let pid = Pid::from_raw(pid.max(0));
        self.crew.members[rank].pid = pid;
        self.group = if rank == 0 { pid } else { self.group };
        Event::Started { rank }
    }

    fn tick(&mut self) -> Vec<Event> {
        self.crew.keeper.rouse();
        let doing = self.crew.board.read();
        // The terminal would stop a background job that reads it, but it does not control the lead.
        if doing[0].prompting && terminal::is_in_background() {
            self.pause();
        }
        let alarm = self.look_for_hang(&doing);
        [Event::Tick { doing }].into_iter().chain(alarm.map(Event::Alarm)).collect()
    }

    fn look_for_hang(&mut self, doing: &[Doing]) -> Option<Alarm> {
        let ranks: Vec<_> = self.supervisor.running().collect();
        let is_stopped =
            |&rank: &usize| self.crew.members[rank].pid.is_some_and(processes::is_stopped);
        let sighting = Sighting {
            attendance: self.crew.segment.attendance(&ranks),
            stopped: ranks.iter().copied().filter(is_stopped).collect(),
            on_device: ranks.iter().copied().filter(|&rank| doing[rank].on_device).collect(),
            doing: ranks.iter().map(|&rank| doing[rank]).collect(),
        };
        self.watchdog.observe(sighting, self.clock.now())
    }

    fn show_stack(&mut self, rank: usize) {
        let member = &mut self.crew.members[rank];
        if let Some(stack) = member.pid.and_then(|pid| stack::ask(pid, &mut member.stack)) {
            say::note(format_args!("the stack of worker {rank}:\n{}", stack.trim_end()));
            self.logs.append(rank, stack.as_bytes());
        }
    }

    fn handle(&mut self, event: Event) {
        if let Event::Failing { rank, report } = &event {
            self.pass_streams();
            self.logs.append(*rank, report.text.as_bytes());
        }
        for action in self.supervisor.handle(event, self.clock.now()) {
            match action {
                Action::MarkGone { rank } => self.crew.segment.mark_gone(rank),
                Action::Release { rank } => self.crew.members[rank].held.clear(),
                Action::Signal { rank, signal } => {
                    send(process::kill_process, self.crew.members[rank].pid, signal);
                }
                Action::SignalGroup { signal } => self.signal_group(signal),
                Action::Pause => self.pause(),
                Action::ShowStack { rank } => self.show_stack(rank),
                Action::Warn(line) => say::warning(line),
                Action::Say(line) => say::note(line),
            }
        }
    }

    fn signal_group(&self, signal: i32) {
        send(process::kill_process_group, self.group, signal);
    }

    fn pause(&self) {
        self.signal_group(SIGSTOP);
        let _ = signal_hook::low_level::raise(SIGSTOP);
        self.signal_group(SIGCONT);
    }

    fn pass_streams(&mut self) {
        self.crew.relay.pump();
        for (rank, member) in self.crew.members.iter_mut().enumerate() {
            member.output.iter_mut().for_each(|output| self.logs.append(rank, &output.bytes()));
        }
    }

    /// Waits a little for the keeper, which exits when it has no descendant left.
    fn linger(&mut self) {
        let (news, started) = (&mut self.crew.keeper.news, Instant::now());
        while LINGER.checked_sub(started.elapsed()).is_some_and(|left| news.wait(left)) {
            news.bytes();
        }
    }
}

/// A process that has just gone needs no signal, so failure is ignored.
fn send(kill: fn(Pid, Signal) -> rustix::io::Result<()>, pid: Option<Pid>, signal: i32) {
    if let (Some(pid), Some(signal)) = (pid, Signal::from_named_raw(signal)) {
        let _ = kill(pid, signal);
    }
}

/// Time as the run lives it. A long gap between two readings means that the launcher was stopped,
/// or the machine asleep, and counts against nobody's deadline.
struct Clock {
    read_at: Instant,
    elapsed: Duration,
}

impl Clock {
    fn start() -> Self {
        Self { read_at: Instant::now(), elapsed: Duration::ZERO }
    }

    fn now(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.read_at, Instant::now());
        self.elapsed += (self.read_at - before).min(2 * TICK);
        self.elapsed
    }
}
