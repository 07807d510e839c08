//! What this process may use of its machine.

use std::{
    fs::read_to_string,
    path::{Path, PathBuf},
};

/// The least budget where nothing limits the process, if the machine has the RAM.
const UNLIMITED_MEMORY: u64 = 2 << 30;
const MEMORY_PER_THREAD: u64 = 128 << 20;
/// Under a limit, the rest is for code, sockets, decoders' scratch and the page cache.
const PERCENT_OF_LIMIT: u64 = 60;

/// The CPUs that this process may keep busy, by its affinity and its cgroup's quota.
pub fn cpu_quota() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The default memory budget: 60% of the cgroup's limit, or else 128 MiB a thread and at least
/// 2 GiB, up to half of the machine.
pub fn default_memory(threads: usize) -> u64 {
    Machine::detect().memory_share(threads, 1, |_| 1)
}

/// A memory limit on this process's cgroup, or on one of its ancestors.
#[derive(Debug, PartialEq, Eq)]
pub struct MemoryLimit {
    /// The cgroup, relative to where cgroups are mounted.
    pub cgroup: PathBuf,
    /// What all of its processes together may use.
    pub bytes: u64,
}

/// A machine's size, and this process's limits on it.
#[derive(Debug)]
pub struct Machine {
    /// All of its CPUs, also those that this process may not use.
    pub cpus: usize,
    /// See [`cpu_quota`].
    pub cpu_quota: usize,
    /// Its memory in bytes, or `u64::MAX` if that is unknown.
    pub ram: u64,
    /// The limits that are below `ram`.
    pub memory_limits: Vec<MemoryLimit>,
}

impl Machine {
    /// The machine that this process runs on.
    pub fn detect() -> Self {
        let ram = total_ram().unwrap_or(u64::MAX);
        let cgroups = read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mut memory_limits = memory_limits(Path::new("/sys/fs/cgroup"), &cgroups);
        memory_limits.retain(|limit| limit.bytes < ram);
        let cpu_quota = cpu_quota();
        Self { cpus: online_cpus().max(cpu_quota), cpu_quota, ram, memory_limits }
    }

    /// The [`default_memory`] of one of several `processes` that share the machine.
    /// `processes_in` says how many of them are in a cgroup, and so share its limit.
    pub fn memory_share(
        &self,
        threads: usize,
        processes: usize,
        processes_in: impl Fn(&Path) -> usize,
    ) -> u64 {
        let share_of = |limit: &MemoryLimit| limit.bytes / processes_in(&limit.cgroup) as u64;
        if let Some(limit) = self.memory_limits.iter().map(share_of).min() {
            return limit / 100 * PERCENT_OF_LIMIT;
        }
        let wanted = UNLIMITED_MEMORY.max(threads as u64 * MEMORY_PER_THREAD);
        wanted.min(self.ram / 2 / processes as u64)
    }
}

fn total_ram() -> Option<u64> {
    let meminfo = read_to_string("/proc/meminfo").ok()?;
    let kibibytes = meminfo.strip_prefix("MemTotal:")?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

/// `/proc/stat` has a line `cpu` for the total, and `cpu0`, `cpu1` and so on for each CPU.
fn online_cpus() -> usize {
    let stat = read_to_string("/proc/stat").unwrap_or_default();
    stat.lines().filter(|line| line.starts_with("cpu") && !line.starts_with("cpu ")).count()
}

/// `cgroups` is the text of `/proc/self/cgroup`, whose lines are `id:controllers:path`.
fn memory_limits(root: &Path, cgroups: &str) -> Vec<MemoryLimit> {
    let mut limits = Vec::new();
    for line in cgroups.lines() {
        let fields: Vec<&str> = line.splitn(3, ':').collect();
        let (mount, file, path) = match fields[..] {
            // Version 2 names no controllers.
            [_, "", path] => (root.to_owned(), "memory.max", path),
            [_, "memory", path] => (root.join("memory"), "memory.limit_in_bytes", path),
            _ => continue,
        };
        for cgroup in Path::new(path.trim_start_matches('/')).ancestors() {
            if let Ok(text) = read_to_string(mount.join(cgroup).join(file))
                && let Ok(bytes) = text.trim().parse()
            {
                limits.push(MemoryLimit { cgroup: cgroup.to_owned(), bytes });
            }
        }
    }
    limits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_found_up_the_tree_in_either_cgroup_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/box/memory.max", "max\n"),
            ("pod/memory.max", "3000\n"),
            ("memory/memory.limit_in_bytes", "2000\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let limit = |cgroup: &str, bytes| MemoryLimit { cgroup: cgroup.into(), bytes };
        assert_eq!(memory_limits(root.path(), "0::/pod/box\n"), [limit("pod", 3000)]);
        assert_eq!(
            memory_limits(root.path(), "4:memory:/seen/from/the/host\n3:cpu:/\n"),
            [limit("", 2000)]
        );
        assert_eq!(memory_limits(root.path(), "0::/\n"), []);
    }

    #[test]
    fn the_lowest_limit_counts() {
        let limit = |bytes| MemoryLimit { cgroup: PathBuf::new(), bytes };
        let memory_limits = vec![limit(3000), limit(1000), limit(2000)];
        let machine = Machine { cpus: 1, cpu_quota: 1, ram: 1 << 30, memory_limits };
        assert_eq!(machine.memory_share(1, 1, |_| 1), 600);
    }
}
