//! Recognises a process that torchrun, MPI, Slurm or Ray has started as one rank of a job.
//!
//! Launchers nest, so the innermost kind is tried first. A variable or two prove nothing: a batch
//! script has some of Slurm's, and a shell may have a stray `RANK`.

use std::{env, fs};

use procfs_core::FromRead;
use procfs_core::process::Stat;
use xxhash_rust::xxh3::xxh3_64;

/// Set by a rank once it has joined its job, so that the programs it starts are not taken for ranks.
pub const JOINED_VARIABLE: &str = "ABREAST_JOINED";
const USUAL_PORT: u16 = 29500;
/// Slurm's ids from here on mean a batch script or an interactive shell.
const FIRST_RESERVED_STEP: usize = 0xffff_fff0;

/// One process's place in a job of several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rank {
    /// The launcher, for messages.
    pub launcher: &'static str,
    /// Its number, from 0.
    pub rank: usize,
    /// How many ranks the job has; at least 2.
    pub size: usize,
    /// Its number on its machine.
    pub local_rank: usize,
    /// How many ranks its machine has, if the launcher says.
    pub local_size: Option<usize>,
    /// The host and port at which the ranks find each other, if there is one.
    pub address: Option<(String, u16)>,
    /// The variable that gave `rank`.
    variable: &'static str,
}

impl Rank {
    /// This process's rank, if it is one.
    pub fn current() -> Option<Self> {
        Self::read(&|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    pub(crate) fn read(get: &dyn Fn(&str) -> Option<String>) -> Option<Self> {
        if [JOINED_VARIABLE, "ABREAST_GROUP_FD"].into_iter().any(|name| get(name).is_some()) {
            return None;
        }
        let number = |name: &str| get(name)?.trim().parse::<usize>().ok();
        let port = number("MASTER_PORT").and_then(|port| u16::try_from(port).ok());
        let from = |launcher, [variable, size, local_rank, local_size]: [&'static str; 4]| {
            Some(Self {
                launcher,
                rank: number(variable)?,
                size: number(size)?,
                local_rank: number(local_rank).unwrap_or(0),
                local_size: number(local_size),
                address: None,
                variable,
            })
        };
        let torchrun = from("torchrun", ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])
            .filter(|_| get("MASTER_ADDR").is_some() && port.is_some());
        let open_mpi = from(
            "Open MPI",
            [
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
            ],
        );
        // `srun --mpi=pmi2` sets the first two of these as well.
        let mpich = from("MPICH", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"])
            .filter(|rank| rank.local_size.is_some());
        let step = number("SLURM_STEP_ID").filter(|&step| step < FIRST_RESERVED_STEP);
        let srun = from("srun", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""])
            .filter(|_| step.is_some())
            .map(|rank| {
                let tasks = get("SLURM_STEP_TASKS_PER_NODE").zip(number("SLURM_NODEID"));
                Self { local_size: tasks.and_then(|(list, node)| tasks_on(&list, node)), ..rank }
            });

        let mut found = torchrun.or(open_mpi).or(mpich).or(srun)?;
        // MPI reaches other machines through a step of its own. Their ranks inherit its id and, as
        // `SLURM_NODELIST`, its nodes, while those beside `mpiexec` are in no step.
        let (nodes, launch) = if found.launcher == "srun" {
            (get("SLURM_STEP_NODELIST"), step)
        } else {
            let name = get("PMIX_NAMESPACE").filter(|_| found.launcher == "Open MPI");
            let launch = name.map(|name| xxh3_64(name.as_bytes()) as u16 as usize);
            (get("SLURM_JOB_NODELIST").or_else(|| get("SLURM_NODELIST")), launch)
        };
        let slurm_host = nodes.filter(|_| found.local_size != Some(found.size));
        let host = get("MASTER_ADDR").or_else(|| slurm_host.map(|list| first_host(&list)));
        // Below the ports that the kernel hands out, and apart for launches that run side by side.
        let job_port = number("SLURM_JOB_ID")
            .map(|job| 15_000 + ((job % 10_000 * 31 + launch.unwrap_or(0)) % 14_000) as u16);
        found.address = host.map(|host| (host, port.or(job_port).unwrap_or(USUAL_PORT)));
        (found.size > 1 && found.rank < found.size).then_some(found)
    }

    /// A name that this job's ranks on this machine compute alike, and no other job does.
    ///
    /// It is that of the launcher's process: the nearest ancestor that is not itself this rank.
    pub fn local_name(&self) -> String {
        let own = format!("{}={}", self.variable, self.rank);
        let mut pid = std::os::unix::process::parent_id() as i32;
        loop {
            let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            let is_rank = variables.split(|&byte| byte == 0).any(|v| v == own.as_bytes());
            match Stat::from_file(format!("/proc/{pid}/stat")) {
                Ok(stat) if is_rank && stat.ppid != 0 => pid = stat.ppid,
                stat => return format!("{pid}-{}", stat.map_or(0, |stat| stat.starttime)),
            }
        }
    }
}

/// Reads one node's count from a list like `2(x3),1`.
fn tasks_on(list: &str, mut node: usize) -> Option<usize> {
    for entry in list.split(',') {
        let (tasks, nodes) = entry.trim_end_matches(')').split_once("(x").unwrap_or((entry, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(rest) => node = rest,
            None => return tasks.parse().ok(),
        }
    }
    None
}

/// The first host of a list like `rack[1-2]n[01-03,7],login`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    let mut rest = list;
    while let Some((before, after)) = rest.split_once('[').filter(|(b, _)| !b.contains(',')) {
        let (ranges, after) = after.split_once(']').unwrap_or((after, ""));
        host.extend([before, ranges.split([',', '-']).next().unwrap_or("")]);
        rest = after;
    }
    host + rest.split(',').next().unwrap_or("")
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_PROCID=6 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=7 SLURM_NODEID=3 \
        SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=n[01-03,7] SLURM_JOB_ID=5";

    fn read(variables: &str) -> Option<Rank> {
        Rank::read(&|name| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        })
    }

    #[test]
    fn srun_gives_a_rank_and_an_address() {
        let rank = read(&format!("{STEP} SLURM_STEP_ID=0 PMI_RANK=6 PMI_SIZE=7")).unwrap();
        assert_eq!((rank.launcher, rank.rank, rank.local_size), ("srun", 6, Some(1)));
        assert_eq!(rank.address.unwrap().0, "n01");
    }

    #[test]
    fn batch_scripts_and_stray_variables_are_no_ranks() {
        assert_eq!(read("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4"), None);
        assert_eq!(read(&format!("{STEP} SLURM_STEP_ID=-5")), None);
        assert_eq!(read(&format!("{STEP} SLURM_STEP_ID=4294967290")), None);
        assert_eq!(read("RANK=1 WORLD_SIZE=4 LOCAL_RANK=1"), None);
        assert_eq!(read("RANK=4 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=1"), None);
    }

    #[test]
    fn the_innermost_launcher_decides() {
        let torchrun = format!("{STEP} SLURM_STEP_ID=0 MASTER_ADDR=a MASTER_PORT=9 RANK=0");
        let rank = read(&format!("{torchrun} WORLD_SIZE=56")).unwrap();
        assert_eq!((rank.size, rank.address), (56, Some(("a".into(), 9))));
        assert_eq!(read(&format!("{torchrun} WORLD_SIZE=1")), None);
    }

    #[test]
    fn the_ranks_of_mpi_inside_slurm_agree_on_the_address_in_a_step_or_not() {
        const JOB: &str = "SLURM_JOB_ID=5 SLURM_JOB_NODELIST=n[1-3]";
        const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3";
        let address = |variables: &[&str]| read(&variables.join(" ")).unwrap().address.unwrap();
        for mpi in [OPEN_MPI, "PMI_RANK=1 PMI_SIZE=3 MPI_LOCALNRANKS=1"] {
            let near = address(&[JOB, mpi, "SLURM_NODELIST=n[1-3]"]);
            assert_eq!(near.0, "n1");
            assert_eq!(near, address(&[JOB, mpi, "SLURM_NODELIST=n[2-3] SLURM_STEP_ID=4"]));
        }
        let side_by_side = ["PMIX_NAMESPACE=1304821761", "PMIX_NAMESPACE=1304887297"];
        let [one, other] = side_by_side.map(|name| address(&[JOB, OPEN_MPI, name]));
        assert_ne!(one, other);
    }

    #[test]
    fn packed_lists_are_unpacked() {
        let hosts = ["a,b[1-2]", "rack[1-2]n[01-03,7].x,login", "gpu-7", "n[9,11]"].map(first_host);
        assert_eq!(hosts, ["a", "rack1n01.x", "gpu-7", "n9"]);
        let tasks = [0, 2, 3, 4].map(|node| tasks_on("2(x3),1", node));
        assert_eq!(tasks, [Some(2), Some(2), Some(1), None]);
    }
}
