//! Makes any batch of a job, in a worker or in the trainer's own process.
//!
//! An [`Engine`] has the threads and the memory that all jobs of a process share, and a
//! [`BatchExecutor`] makes one job's batches on it. Each module uses only those listed after it:
//!
//! | module | job |
//! | --- | --- |
//! | `executor` | cuts a batch into parts, and joins them again |
//! | `source` | fetches a part's records: directly, from a window, from memory or from a cache |
//! | `cache` | keeps records for later epochs, in memory or in a folder |
//! | `stages`, `python` | run the stages on a part, and name the record that fails |
//! | `picks`, `blocks` | find the records at given positions; read stored blocks |
//! | `task` | what a running task can do: start others, reserve memory, report progress |
//! | `threads`, `meter` | share the CPU threads among jobs, and measure their time |

mod blocks;
mod cache;
mod engine;
mod executor;
#[cfg(debug_assertions)]
mod faults;
mod machine;
mod meter;
mod picks;
mod python;
mod source;
mod stages;
mod task;
#[cfg(test)]
mod testing;
mod threads;

pub use engine::{Engine, Resources};
pub use executor::{BatchExecutor, BatchOutput, BatchRequest, BatchTask, JobData};
pub use machine::{Machine, MemoryLimit, cpu_quota, default_memory};
pub use python::{Host, Python};
