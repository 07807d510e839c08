//! What this process may use of its machine.

use std::{fs::read_to_string, path::Path};

/// The budget where nothing limits the process.
const UNLIMITED_MEMORY: u64 = 2 << 30;
/// Under a limit, the rest is for code, sockets, decoders' scratch and the page cache.
const PERCENT_OF_LIMIT: u64 = 60;

/// The CPUs that this process may keep busy, by its affinity and its cgroup's quota.
pub fn cpu_quota() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The default memory budget: 60% of the cgroup's limit, or else 128 MiB a thread and at least
/// 2 GiB, up to half of the machine.
pub fn default_memory(threads: usize) -> u64 {
    let machine = read_to_string("/proc/meminfo").ok().and_then(|text| {
        Some(text.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    });
    let machine = machine.unwrap_or(u64::MAX);
    let cgroups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    match cgroup_limit(Path::new("/sys/fs/cgroup"), &cgroups).filter(|&limit| limit < machine) {
        Some(limit) => limit / 100 * PERCENT_OF_LIMIT,
        None => UNLIMITED_MEMORY.max((threads as u64) << 27).min(machine / 2),
    }
}

/// The lowest memory limit on the process's cgroup or its ancestors, in either cgroup version.
fn cgroup_limit(root: &Path, cgroups: &str) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let folders = Path::new(path.trim_start_matches('/')).ancestors();
        let texts = folders.filter_map(|folder| read_to_string(mount.join(folder).join(file)).ok());
        texts.filter_map(|text| text.trim().parse::<u64>().ok()).min()
    };
    cgroups.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_up_the_tree_counts() {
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
        assert_eq!(cgroup_limit(root.path(), "0::/pod/box\n"), Some(3000));
        assert_eq!(
            cgroup_limit(root.path(), "4:memory:/seen/from/the/host\n3:cpu:/\n"),
            Some(2000)
        );
        assert_eq!(cgroup_limit(root.path(), "0::/\n"), None);
    }
}
