//! The environment that all workers of a run have in common.

use std::env;
use std::ffi::OsString;

use abreast_devices::cpu;

use super::Launch;

/// The first is the one that users set. Torch takes the second over it.
const THREAD_COUNTS: [&str; 3] = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"];
/// Set only when they are on, so an inherited one must not get through.
const SWITCHES: [&str; 5] = [
    "ABREAST_AUTO",
    "ABREAST_EXPLICIT",
    "ABREAST_PINNED_PLAN",
    "ABREAST_EXPLAIN",
    "ABREAST_SHARE_DEVICES",
];
/// Has glibc keep freed memory for the next step. By default it returns a step's activations to the
/// kernel and faults them in again, page by page, which can take a fifth of a step on the CPU.
const KEEP_FREED_MEMORY: [(&str, u64); 2] =
    [("MALLOC_TRIM_THRESHOLD_", 1 << 30), ("MALLOC_MMAP_THRESHOLD_", 32 << 20)];
/// Has it ask for huge pages too. A tensor too large to be kept then takes 1/512 of the faults.
const HUGE_PAGES: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");

/// How many compute threads each worker gets: the user's choice, or an equal part of the cores.
pub fn threads(workers: usize) -> usize {
    let chosen = env::var(THREAD_COUNTS[0]).ok().and_then(|count| count.trim().parse().ok());
    chosen.filter(|&n| n > 0).unwrap_or_else(|| cpu::threads_per_worker(cpu::cores(), workers))
}

/// The variables to set, in order, or to remove where there is no value.
pub fn common(launch: &Launch, seed: u32, threads: usize) -> Vec<(OsString, Option<OsString>)> {
    let mut set = launch.options.environment();
    set.push(("ABREAST_SEED", seed.to_string()));
    // What each worker has, and what the lead takes if the others are shed.
    set.push(("ABREAST_THREADS", format!("{threads} {}", self::threads(1))));
    let is_number = |name| env::var(name).is_ok_and(|value| value.trim().parse::<u32>().is_ok());
    let unchosen = THREAD_COUNTS.into_iter().filter(|&name| !is_number(name));
    set.extend(unchosen.map(|name| (name, threads.to_string())));
    let allocator = KEEP_FREED_MEMORY.map(|(name, bytes)| (name, bytes.to_string()));
    let allocator = allocator.into_iter().chain([(HUGE_PAGES.0, HUGE_PAGES.1.to_owned())]);
    // Whoever has tuned the allocator is left to do all of it.
    if allocator.clone().all(|(name, _)| env::var_os(name).is_none()) {
        set.extend(allocator);
    }
    // Sets of strings must iterate in one order on all workers.
    if !is_number("PYTHONHASHSEED") {
        set.push(("PYTHONHASHSEED", seed.to_string()));
    }
    let removed = SWITCHES.into_iter().map(|name| (name.into(), None));
    let set = set.into_iter().map(|(name, value)| (name.into(), value.into()));
    let set = set.chain(launch.environment.iter().cloned());
    removed.chain(set.map(|(name, value)| (name, Some(value)))).collect()
}
