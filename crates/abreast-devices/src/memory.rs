//! Host memory: how much is free, and whether the kernel has killed a process for lack of it, which
//! shows only as SIGKILL.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use abreast_core::units::format_size;

/// Watches the kernel's count of such kills: the cgroup's if there is one, else the machine's.
#[derive(Debug)]
pub struct Watch {
    counter: PathBuf,
    kills: Option<u64>,
    limit: Option<Shortage>,
}

/// The memory that was not enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// That of a job or a container, in bytes.
    Cgroup(u64),
    /// That of the machine, in bytes.
    Machine(u64),
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (holder, bytes) = match *self {
            Self::Cgroup(bytes) => ("this job or container may use", bytes),
            Self::Machine(bytes) => ("this machine has", bytes),
        };
        let size = format_size(bytes);
        write!(
            f,
            "out of memory: the kernel killed a process for lack of host memory ({holder} {size})"
        )
    }
}

impl Watch {
    /// Counts the kills from now on.
    pub fn start() -> Self {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Self {
        let cgroups = cgroups(root);
        let files = |names: [&'static str; 2]| {
            cgroups.iter().flat_map(move |cgroup| names.map(|name| cgroup.join(name)))
        };
        let counter = files(["memory.events", "memory.oom_control"])
            .find(|file| field(file, "oom_kill").is_some())
            .unwrap_or_else(|| root.join("proc/vmstat"));
        let machine = meminfo(root, "MemTotal:");
        let cgroup = files(["memory.max", "memory.limit_in_bytes"])
            .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
            .filter(|&bytes| machine.is_none_or(|machine| bytes < machine))
            .min();
        let limit = cgroup.map(Shortage::Cgroup).or(machine.map(Shortage::Machine));
        Self { kills: field(&counter, "oom_kill"), counter, limit }
    }

    /// What ran short, if a process has been killed for it since the last call.
    pub fn shortage(&mut self) -> Option<Shortage> {
        let before = std::mem::replace(&mut self.kills, field(&self.counter, "oom_kill"));
        self.limit.filter(|_| self.kills > before)
    }
}

/// The bytes that processes may still take, on this machine and within every cgroup's limit.
pub fn available() -> Option<u64> {
    available_under(Path::new("/"))
}

/// The bytes in use on the whole machine, and those that it has.
pub fn used_and_total() -> Option<(u64, u64)> {
    let [total, left] = ["MemTotal:", "MemAvailable:"].map(|name| meminfo(Path::new("/"), name));
    Some((total?.saturating_sub(left?), total?))
}

fn available_under(root: &Path) -> Option<u64> {
    let left = |cgroup: &PathBuf| {
        let number = |names: [&str; 2]| {
            let read = |name| fs::read_to_string(cgroup.join(name)).ok()?.trim().parse().ok();
            names.into_iter().find_map(read)
        };
        let limit: u64 = number(["memory.max", "memory.limit_in_bytes"])?;
        let used: u64 = number(["memory.current", "memory.usage_in_bytes"])?;
        // The kernel drops cached files before it kills.
        let stat = |name: &str| field(&cgroup.join("memory.stat"), name);
        let cached = ["active_file", "inactive_file"]
            .map(|name| stat(&format!("total_{name}")).or_else(|| stat(name)).unwrap_or(0));
        Some(limit.saturating_sub(used.saturating_sub(cached.iter().sum())))
    };
    let machine = meminfo(root, "MemAvailable:");
    cgroups(root).iter().filter_map(left).chain(machine).min()
}

/// The folders of this process's memory cgroup and its ancestors, innermost first.
fn cgroups(root: &Path) -> Vec<PathBuf> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let member = |marker: &str| memberships.lines().find_map(|line| line.split_once(marker));
    let (mount, path) = match (member(":memory:/"), member("0::/")) {
        (Some((_, path)), _) => ("sys/fs/cgroup/memory", path),
        (None, Some((_, path))) => ("sys/fs/cgroup", path),
        (None, None) => return vec![],
    };
    Path::new(path).ancestors().map(|path| root.join(mount).join(path)).collect()
}

fn meminfo(root: &Path, name: &str) -> Option<u64> {
    field(&root.join("proc/meminfo"), name).map(|kib| kib << 10)
}

fn field(file: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, file: &str, text: &str) {
        fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        fs::write(root.join(file), text).unwrap();
    }

    #[test]
    fn free_memory_is_within_the_cgroups_limit_and_counts_cached_files() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        write(root, "proc/meminfo", "MemAvailable:  8 kB\n");
        assert_eq!(available_under(root), Some(8192));
        write(root, "proc/self/cgroup", "0::/job\n");
        write(root, "sys/fs/cgroup/job/memory.max", "5000\n");
        write(root, "sys/fs/cgroup/job/memory.current", "4000\n");
        write(root, "sys/fs/cgroup/job/memory.stat", "anon 3700\ninactive_file 300\n");
        assert_eq!(available_under(root), Some(1300));
    }

    #[test]
    fn a_kill_in_the_cgroup_names_the_tightest_limit_above_it() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        write(root, "proc/meminfo", "MemTotal:  16777216 kB\n");
        write(root, "proc/self/cgroup", "0::/job/step\n");
        write(root, "sys/fs/cgroup/job/memory.max", "2147483648\n");
        write(root, "sys/fs/cgroup/job/step/memory.max", "max\n");
        write(root, "sys/fs/cgroup/job/step/memory.events", "oom 4\noom_kill 3\n");
        let mut watch = Watch::under(root);
        assert_eq!(watch.shortage(), None);

        write(root, "sys/fs/cgroup/job/step/memory.events", "oom 5\noom_kill 4\n");
        assert_eq!(watch.shortage(), Some(Shortage::Cgroup(2 << 30)));
        assert_eq!(watch.shortage(), None);
    }

    #[test]
    fn without_cgroups_the_count_is_the_machines() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        write(root, "proc/meminfo", "MemTotal:  16777216 kB\n");
        write(root, "proc/vmstat", "oom_kill 0\n");
        let mut watch = Watch::under(root);
        write(root, "proc/vmstat", "oom_kill 1\n");
        assert_eq!(watch.shortage(), Some(Shortage::Machine(16 << 30)));
    }
}
