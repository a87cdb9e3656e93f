//! What a rank knows that a stranger does not, and what it falls back on where there is nothing.
//!
//! A rank decides from its own machine alone whether it will fall back. If it did so whenever a
//! peer lacked the better secret, a stranger would only have to lack it.

use std::env;

use super::Key;
use super::home::{self, HomeSecret};
use crate::cluster::Rank;

/// The variable in which a user gives a job its secret. No other is then accepted.
pub const SECRET_VARIABLE: &str = "ABREAST_SECRET";
/// Open MPI up to version 4 draws 128 bits for each job, and gives them to its ranks alone.
const OPEN_MPI_KEY: &str = "OMPI_MCA_orte_precondition_transports";

/// The keys with which a rank proves itself, and for which it admits others.
#[derive(Clone)]
pub struct Secrets {
    /// From the user or the launcher.
    pub(super) given: Option<Key>,
    pub(super) home: Option<Key>,
    /// From the job's name, which a stranger may know or guess.
    pub(super) guessable: Option<Key>,
    /// Where they are from, for messages.
    pub sources: String,
}

impl Secrets {
    /// Those of this process. `handed` is one that the caller has got from the launcher.
    pub fn of(rank: &Rank, handed: Option<&str>) -> Self {
        Self::read(rank, handed, &|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    pub(super) fn read(
        rank: &Rank,
        handed: Option<&str>,
        get: &dyn Fn(&str) -> Option<String>,
    ) -> Self {
        let names: &[_] = match rank.launcher {
            "torchrun" => &["TORCHELASTIC_RUN_ID"],
            "srun" => &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            _ => &["SLURM_JOB_ID", "PMIX_NAMESPACE"],
        };
        let name: Vec<_> = names.iter().map(|name| get(name).unwrap_or_default()).collect();
        let key = |secret: &[u8]| blake3::derive_key("abreast 2026 the secret of a job", secret);
        if let Some(secret) = get(SECRET_VARIABLE) {
            let (given, sources) = (Some(key(secret.trim().as_bytes())), SECRET_VARIABLE.into());
            return Self { given, home: None, guessable: None, sources };
        }

        let open_mpi = get(OPEN_MPI_KEY).filter(|_| rank.launcher == "Open MPI");
        let given = handed.or(open_mpi.as_deref()).map(|secret| key(secret.as_bytes()));
        let mut sources = Vec::from_iter(given.map(|_| "the launcher's key".to_owned()));
        let path = get("HOME").map(Into::into).or_else(env::home_dir);
        let home = path.map(|home| home::path(&home)).and_then(|path| {
            let secret = HomeSecret::at(&path);
            sources.push(match &secret {
                Ok(_) => path.display().to_string(),
                Err(why) => format!("not {} ({why})", path.display()),
            });
            secret.ok()
        });
        let is_one_machine = rank.local_size == Some(rank.size);
        let all_have_one =
            given.is_some() || home.as_ref().is_some_and(|home| home.is_shared || is_one_machine);
        let guessable = (!all_have_one).then(|| key(name.join(" ").as_bytes()));
        sources.extend(guessable.map(|_| "the job's name".to_owned()));
        let home = home.map(|home| key(&home.bytes));
        Self { given, home, guessable, sources: sources.join("; ") }
    }

    /// The best first.
    pub(super) fn keys(&self) -> [Option<Key>; 3] {
        [self.given, self.home, self.guessable]
    }
}
