//! One budget for the batches, windows, caches and indexes of a process.
//!
//! Whoever holds much memory holds a [`Reservation`] of its real size in the [`MemoryPool`]. What
//! can be made again is registered as [`Evictable`], and gives way when others need the room. An
//! [`LruMap`] is such a holder, for values that are loaded once and shared.

mod lru;
mod pool;
mod room;

pub use crate::{
    lru::LruMap,
    pool::{
        Candidate, Consumer, Evictable, MemoryPool, ReadPermit, Reservation, Tier, admitted_bytes,
        limit_to_admit,
    },
    room::{FleetRoom, Room, SPILL_FLAGS, check_window, no_room_error},
};
