//! Divides a host's CPUs and memory among the ranks that run on it.
//!
//! Ranks start in up to two levels. `srun` or `mpirun` starts *tasks*, and may bind each to CPUs or
//! a cgroup of its own. torchrun or Lightning starts several *processes* within a task, which share
//! all that the task has. Without either, there is one task of one process.

use std::{path::Path, sync::Once};

use forebay_engine::Machine;

/// The tasks on this host, under Open MPI, MPICH or Intel MPI, and MVAPICH.
const MPI_VARIABLES: [&str; 3] =
    ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"];

/// Looks up an environment variable.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What one embedded loader may use.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub threads: usize,
    pub memory: u64,
    /// The memory that it would have as the only rank on its host.
    pub undivided_memory: u64,
}

pub(crate) struct LocalRanks {
    tasks: usize,
    /// The CPUs of all those tasks together, if the launcher says.
    cpus_of_tasks: Option<usize>,
    processes_per_task: usize,
    /// Whether a launcher says that there is no other. Ranks started by hand have no such word.
    pub is_known_to_be_alone: bool,
}

impl LocalRanks {
    /// `local_world_size` stands in for the variable, which Lightning does not set.
    pub fn detect(environment: Environment<'_>, local_world_size: Option<usize>) -> Self {
        let count = |name: &str| read(environment, name, parse_count);
        let mut launched_tasks = None;
        let mut cpus_of_tasks = None;
        // MPI comes first, as `mpirun` starts its own daemons through `srun`, one to a host.
        if let Some(mpi_tasks) = MPI_VARIABLES.into_iter().find_map(count) {
            launched_tasks = Some(mpi_tasks);
        } else if let Some(slurm_tasks) = slurm_tasks(environment) {
            launched_tasks = Some(slurm_tasks);
            cpus_of_tasks = count("SLURM_CPUS_ON_NODE");
        }
        // Scripts often export LOCAL_WORLD_SIZE for the tasks themselves, which must not count
        // twice. Only torchrun is known to start processes within one task of several.
        let is_torchrun = environment("TORCHELASTIC_RUN_ID").is_some();
        let tasks = launched_tasks.unwrap_or(1);
        let mut processes = None;
        if tasks == 1 || is_torchrun {
            processes = count("LOCAL_WORLD_SIZE").or(local_world_size);
        }
        let processes_per_task = processes.unwrap_or(1).max(1);
        let is_launched = launched_tasks.or(processes).is_some();
        let is_known_to_be_alone = is_launched && tasks == 1 && processes_per_task == 1;
        Self { tasks, cpus_of_tasks, processes_per_task, is_known_to_be_alone }
    }

    pub fn count(&self) -> usize {
        self.tasks.saturating_mul(self.processes_per_task)
    }

    /// One rank's CPUs.
    pub fn cpus(&self, machine: &Machine) -> usize {
        let mut task_cpus = machine.cpu_quota;
        if self.tasks > 1 {
            // The quota of a task that is bound to CPUs is its share already, so what is divided
            // is the CPUs of all tasks.
            let shared = self.cpus_of_tasks.unwrap_or(machine.cpus);
            task_cpus = task_cpus.min(shared / self.tasks);
        }
        (task_cpus / self.processes_per_task).max(1)
    }

    /// One rank's share, except where the user has chosen `threads` or `memory`.
    pub fn share(&self, machine: &Machine, threads: Option<usize>, memory: Option<u64>) -> Share {
        let ranks_in_cgroup = |cgroup: &Path| {
            if is_slurm_task(cgroup) { self.processes_per_task } else { self.count() }
        };
        // From the undivided CPUs, so that a rank gets what a lone loader would while RAM lasts.
        let lone_threads = threads.unwrap_or(machine.cpu_quota);
        let default_memory = machine.memory_share(lone_threads, self.count(), ranks_in_cgroup);
        Share {
            threads: threads.unwrap_or(self.cpus(machine)),
            memory: memory.unwrap_or(default_memory),
            undivided_memory: memory.unwrap_or(machine.memory_share(lone_threads, 1, |_| 1)),
        }
    }
}

/// The tasks that `srun` started on this host. A batch script's own process is not one of them: it
/// has the job's `SLURM_TASKS_PER_NODE`, but not the step's variable.
fn slurm_tasks(environment: Environment<'_>) -> Option<usize> {
    let node = environment("SLURM_NODEID").and_then(|text| text.trim().parse().ok());
    read(environment, "SLURM_STEP_TASKS_PER_NODE", |list| tasks_on_node(list, node))
}

/// Reads a list such as `4(x2),3`, which has four tasks on each of two nodes and three on the
/// third. A node that is not in the list is taken to be as full as the fullest.
fn tasks_on_node(list: &str, node: Option<usize>) -> Option<usize> {
    let mut nodes_so_far = 0usize;
    let mut most_tasks = 1;
    for entry in list.split(',') {
        let (tasks, nodes) = match entry.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?),
            None => (entry, "1"),
        };
        let tasks = parse_count(tasks)?;
        nodes_so_far = nodes_so_far.saturating_add(parse_count(nodes)?);
        if node.is_some_and(|node| node < nodes_so_far) {
            return Some(tasks);
        }
        most_tasks = most_tasks.max(tasks);
    }
    Some(most_tasks)
}

/// Whether a cgroup holds one Slurm task only, as `job_7/step_0/user/task_3` does.
fn is_slurm_task(cgroup: &Path) -> bool {
    let path = cgroup.to_string_lossy();
    path.split_once("/step_").is_some_and(|(_, within_step)| within_step.contains("/task_"))
}

fn parse_count(text: &str) -> Option<usize> {
    text.trim().parse().ok().filter(|&count| count > 0)
}

/// A launcher's variable. It only tunes defaults, so one that makes no sense stops no training.
fn read(
    environment: Environment<'_>,
    name: &str,
    parse: impl Fn(&str) -> Option<usize>,
) -> Option<usize> {
    static WARNED: Once = Once::new();
    let text = environment(name)?;
    let count = parse(&text);
    if count.is_none() {
        WARNED.call_once(|| {
            tracing::warn!(
                "{name} is {text:?}, not a count above 0, so the loader may take more than its \
                 share of this host; correct it, or pass threads and memory"
            );
        });
    }
    count
}

#[cfg(test)]
mod tests {
    use forebay_engine::MemoryLimit;

    use super::*;

    const GIB: u64 = 1 << 30;

    fn machine(cpu_quota: usize, ram: u64, limits: &[(&str, u64)]) -> Machine {
        let limit = |&(cgroup, bytes): &(&str, u64)| MemoryLimit { cgroup: cgroup.into(), bytes };
        Machine { cpus: 64, cpu_quota, ram, memory_limits: limits.iter().map(limit).collect() }
    }

    /// `variables` is like `A=1 B=2`.
    fn ranks(variables: &str) -> LocalRanks {
        let lookup = |name: &str| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        };
        LocalRanks::detect(&lookup, None)
    }

    #[test]
    fn each_launcher_divides_the_cpus_once() {
        let step = "SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_CPUS_ON_NODE=32";
        let torchrun = "TORCHELASTIC_RUN_ID=a LOCAL_WORLD_SIZE=4";
        for (variables, quota, count, cpus) in [
            ("", 64, 1, 64),
            ("LOCAL_WORLD_SIZE=8", 64, 8, 8),
            ("LOCAL_WORLD_SIZE=8", 2, 8, 1),
            ("LOCAL_WORLD_SIZE=0", 64, 1, 64),
            ("SLURM_TASKS_PER_NODE=8 SLURM_NODEID=0 SLURM_PROCID=0", 32, 1, 32),
            (&format!("{step} SLURM_NODEID=1"), 32, 4, 8),
            (&format!("{step} SLURM_NODEID=2"), 32, 2, 16),
            (&format!("{step} SLURM_NODEID=9"), 32, 4, 8),
            // srun has bound the task to its own eight CPUs.
            (&format!("{step} SLURM_NODEID=0"), 8, 4, 8),
            (&format!("{step} SLURM_NODEID=0 LOCAL_WORLD_SIZE=4"), 8, 4, 8),
            (&format!("{step} SLURM_NODEID=0 {torchrun}"), 8, 16, 2),
            (&format!("SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID=1 {torchrun}"), 32, 4, 8),
            ("SLURM_STEP_TASKS_PER_NODE=4(x SLURM_NODEID=0", 32, 1, 32),
            // mpirun has bound the task to one of two sockets.
            ("OMPI_COMM_WORLD_LOCAL_SIZE=8 SLURM_STEP_TASKS_PER_NODE=1", 32, 8, 8),
        ] {
            let ranks = ranks(variables);
            let found = (ranks.count(), ranks.cpus(&machine(quota, GIB, &[])));
            assert_eq!(found, (count, cpus), "{variables} with a quota of {quota}");
        }
    }

    #[test]
    fn a_memory_limit_is_divided_among_the_ranks_that_it_covers() {
        let ranks = ranks("SLURM_STEP_TASKS_PER_NODE=4 SLURM_NODEID=0");
        let memory = |limits| ranks.share(&machine(64, 512 * GIB, limits), None, None).memory;
        let step = ("slurm/job_7/step_0", 4000);
        assert_eq!(memory(std::slice::from_ref(&step)), 600);
        assert_eq!(memory(&[("slurm/job_7/step_0/user/task_3", 1000)]), 600);
        assert_eq!(memory(&[("job_7/step_0/user/task_3", 2000), ("job_7/step_0", 4000)]), 600);
    }

    #[test]
    fn without_a_limit_a_rank_gets_a_lone_loaders_memory_while_half_of_the_ram_lasts() {
        let ranks = ranks("LOCAL_WORLD_SIZE=8");
        let memory = |quota, ram| ranks.share(&machine(quota, ram, &[]), None, None).memory;
        assert_eq!(memory(64, 512 * GIB), 8 * GIB);
        assert_eq!(memory(8, 512 * GIB), 2 * GIB);
        assert_eq!(memory(64, 16 * GIB), GIB);
    }

    #[test]
    fn what_the_user_chose_is_not_divided() {
        let share = ranks("LOCAL_WORLD_SIZE=8").share(&machine(8, GIB, &[]), Some(6), Some(GIB));
        assert_eq!(share, Share { threads: 6, memory: GIB, undivided_memory: GIB });
    }
}
