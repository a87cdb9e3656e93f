//! The processes of one attempt, and the launcher's ends of all that connects it to them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use abreast_comm::Segment;
use abreast_comm::board::Board;
use rustix::process::Pid;

use super::input::Relay;
use super::keeper::{Keeper, Plan, WorkerPlan};
use super::lines::Lines;
use super::seats::Seat;
use super::{Launch, Output};
use crate::{Context, Failure};

/// Dropping it ends every process that is left, and only then frees the devices.
pub struct Crew {
    pub keeper: Keeper,
    pub members: Vec<Member>,
    pub segment: Segment,
    pub board: Board,
    pub relay: Relay,
}

/// One worker, as the launcher holds it.
pub struct Member {
    /// Known from when it has started until it has exited.
    pub pid: Option<Pid>,
    pub messages: Lines,
    /// What it prints, unless that goes to the launcher's own streams.
    pub output: Option<Lines>,
    /// Where it writes its stack when asked to.
    pub stack: Lines,
    pub held: Vec<OwnedFd>,
}

impl Crew {
    /// Starts a worker in each seat, with `environment` in common.
    pub fn start(
        launch: &Launch,
        environment: Vec<(OsString, Option<OsString>)>,
        seats: Vec<Seat>,
        context: &Context,
    ) -> Result<Self, Failure> {
        let count = seats.len();
        let (segment, board) = (Segment::create(count)?, Board::create(count)?);
        let (relay, inputs) = Relay::open(count)?;
        // The workers' ends, which the launcher closes once the keeper has them.
        let mut lent = Vec::new();
        let (mut members, mut workers) = (Vec::new(), Vec::new());

        for (rank, (seat, input)) in seats.into_iter().zip(inputs).enumerate() {
            let mut pipe = || -> io::Result<_> {
                let (reader, writer) = io::pipe()?;
                let number = writer.as_raw_fd();
                lent.push(OwnedFd::from(writer));
                Ok((Lines::new(reader.into())?, number))
            };
            let ((messages, messages_fd), (stack, stack_fd)) = (pipe()?, pipe()?);
            let is_shown = rank == 0 && launch.output == Output::Shown;
            let (output, output_fd) = (!is_shown).then(pipe).transpose()?.unzip();
            let streams = [input.as_ref().map(AsRawFd::as_raw_fd), output_fd, output_fd];
            lent.extend(input);

            let named = [
                ("ABREAST_GROUP_FD", segment.as_fd().as_raw_fd()),
                ("ABREAST_BOARD_FD", board.as_fd().as_raw_fd()),
                ("ABREAST_MESSAGES_FD", messages_fd),
                ("ABREAST_STACK_FD", stack_fd),
            ];
            let place = [("ABREAST_RANK", rank as i32), ("ABREAST_WORKERS", count as i32)];
            let variables = place.iter().chain(&named);
            let mut environment: BTreeMap<_, _> =
                variables.map(|(name, number)| (name.to_string(), number.to_string())).collect();
            environment.extend(seat.environment);
            let held = seat.held.iter().map(AsRawFd::as_raw_fd);
            let kept = named.iter().map(|&(_, number)| number).chain(held).collect();

            workers.push(WorkerPlan { environment, streams, kept });
            members.push(Member { pid: None, messages, output, stack, held: seat.held });
        }

        let (words, lead_forks) = (launch.program.words(context)?, launch.program.is_python());
        let keeper = Keeper::start(&Plan { words, environment, workers, lead_forks }, context)?;
        Ok(Self { keeper, members, segment, board, relay })
    }
}
