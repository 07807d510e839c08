//! Makes any batch of a job, in a worker or in the trainer's own process.
//!
//! An [`Engine`] has the threads and the memory that all jobs of a process share, and a
//! [`BatchExecutor`] makes one job's batches on it. Each module uses only those listed after it:
//!
//! | module | job |
//! | --- | --- |
//! | `executor`, `collate` | cut a batch into parts, and join them again |
//! | `buckets` | sorts positions by their records' lengths |
//! | `input` | puts together the way in which an input is read |
//! | `measurer` | measures records for a view |
//! | `view` | reads the records of a view from the stored ones |
//! | `source` | fetches a part's records: directly, from a window, from memory or from a cache |
//! | `cache` | keeps records for later epochs, in memory or in a folder |
//! | `unpack` | unpacks compressed shards and row groups, into memory or the spill folder |
//! | `peers` | gets records from the worker that owns them |
//! | `stages` | runs the stages on a part, and names the record that fails |
//! | `python`, `files` | call users' Python; load the files that records name |
//! | `picks`, `blocks` | find the records at given positions; read stored blocks |
//! | `task` | what a running task can do: start others, reserve memory, report progress |
//! | `threads`, `meter` | share the CPU threads among jobs, and measure their time |

mod blocks;
mod buckets;
mod cache;
mod collate;
mod engine;
mod executor;
#[cfg(debug_assertions)]
mod faults;
mod files;
mod input;
mod machine;
mod measurer;
mod meter;
mod peers;
mod picks;
mod python;
mod resources;
mod source;
mod stages;
mod task;
#[cfg(test)]
mod testing;
mod threads;
mod unpack;
mod view;

pub use engine::{Engine, Resources};
pub use executor::{BatchExecutor, BatchOutput, BatchRequest, BatchTask};
pub use forebay_spill::SpillStats;
pub use machine::{Machine, MemoryLimit, cpu_quota, default_memory};
pub use measurer::Measurer;
pub use peers::Peers;
pub use python::{ForkServer, Host, ModuleDigests, Python, Runner};
pub use resources::JobData;
pub use unpack::SpillOptions;
