//! `abreast run` as one rank of another launcher's job.
//!
//! That launcher supervises, so this process takes a device and then becomes the worker. Signals
//! and the exit code pass as they would for `python`.

use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;

use abreast_devices::cluster::Rank;

use super::{Count, Launch, environment, fresh_seed, seats, sys};
use crate::{Context, Exit, Failure, context, say};

impl Launch {
    /// Replaces this process with the worker of `rank`. It returns only if that fails.
    pub fn become_rank(mut self, rank: &Rank, context: &Context) -> Result<Exit, Failure> {
        let (launcher, size) = (rank.launcher, rank.size);
        if let Count::Exactly(count) = self.options.workers
            && ![1, size].contains(&count)
        {
            return Err(Failure::usage(format!("cannot start {count} workers"))
                .cause(format!("{launcher} has started {size} ranks, and each is one worker"))
                .hint(format!("leave out `-n`, and ask {launcher} for one rank a device")));
        }
        if rank.rank == 0 && (self.options.restarts > 0 || self.options.hang_timeout.is_some()) {
            say::warning(format_args!(
                "`--restarts` and `--hang-timeout` have no effect, as {launcher} supervises"
            ));
        }
        self.options.workers = Count::Exactly(size);
        let mut seating = seats::choose_for(rank, &self, context)?;
        let seat = seating.seats.remove(0);
        if rank.rank == 0 {
            let place = seating.place;
            say::note(format_args!("{size} workers under {launcher}, the first on {place}"));
        }

        let words = self.program.words_under("abreast._commands.worker.rank", context)?;
        // The lead's seed is handed round later, but Python takes its hash seed as it starts.
        let hash_seed = self.options.seed.unwrap_or(0);
        let threads = environment::threads(rank.local_size.unwrap_or(1));
        let mut command = context::command(&words, &environment::common(&self, hash_seed, threads));
        let seed = self.options.seed.unwrap_or_else(fresh_seed);
        command.env("ABREAST_SEED", seed.to_string()).envs(seat.environment);
        sys::bequeath(&mut command, seat.held.iter().map(AsRawFd::as_raw_fd).collect());
        Err(Failure::from(command.exec()).within(format!("cannot start `{}`", self.program)))
    }
}
