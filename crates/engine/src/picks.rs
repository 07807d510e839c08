//! Which records are at given positions of one input.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
    time::Duration,
};

use forebay_compile::InputPlan;
use forebay_memory::{Consumer, LruMap, MemoryPool, Reservation, Tier, admitted_bytes};
use forebay_plan::{Piece, RecordId, Slot, Span, Window, WindowId};

/// The windows of one input that stay in memory between uses: the present one, and the one before
/// for ranks that lag.
pub(crate) const MAX_IDLE_WINDOWS: usize = 2;
/// Ranks that have drifted apart use more windows than that, but each of them every few moments.
const IN_USE_FOR: Duration = Duration::from_secs(2);
/// How long a window stays in memory without being used.
pub(crate) const MAX_IDLE_TIME: Duration = Duration::from_secs(20);

/// Some records of one input, in order.
pub(crate) struct Picks {
    /// The epoch that they are wanted for.
    pub epoch: u64,
    /// The records.
    pub records: Vec<RecordId>,
    /// The same records, window by window.
    pub windows: Vec<WindowPicks>,
}

/// Some records of one window, in order.
pub(crate) struct WindowPicks {
    pub id: WindowId,
    pub window: Arc<Window>,
    /// All the positions around these that lie in the window.
    pub window_span: Span,
    /// The last of the positions that these stand for.
    pub last_position: u64,
    pub slots: Vec<Slot>,
    /// How many of the window's positions these stand for. That is more than `slots` if a cache
    /// has served the others.
    pub positions: u64,
}

impl Picks {
    /// Records that are wanted by their numbers alone, for a source that has no windows.
    pub fn of_numbers(input: u32, numbers: impl Iterator<Item = u64>) -> Self {
        let records = numbers.map(|number| RecordId { input, ..RecordId::new(number) }).collect();
        Self { epoch: 0, records, windows: Vec::new() }
    }

    /// The picks whose index among these meets `is_wanted`.
    pub fn filter(&self, is_wanted: impl Fn(usize) -> bool) -> Self {
        let records = self.records.iter().enumerate().filter(|(index, _)| is_wanted(*index));
        let records = records.map(|(_, record)| *record).collect();
        let mut wanted = Self { epoch: self.epoch, records, windows: Vec::new() };
        let mut index = 0;
        for picks in &self.windows {
            let mut slots = Vec::new();
            for &slot in &picks.slots {
                if is_wanted(index) {
                    slots.push(slot);
                }
                index += 1;
            }
            if !slots.is_empty() {
                let window = Arc::clone(&picks.window);
                wanted.windows.push(WindowPicks { window, slots, ..*picks });
            }
        }
        wanted
    }
}

/// Finds the records at an input's positions. It keeps the order of the windows in use, which takes
/// milliseconds to work out.
pub(crate) struct Picker {
    input: Arc<InputPlan>,
    memory: Arc<MemoryPool>,
    windows: Arc<LruMap<WindowId, OnceLock<WindowOrder>>>,
}

struct WindowOrder {
    window: Arc<Window>,
    _reservation: Reservation,
}

impl Picker {
    pub fn new(input: Arc<InputPlan>, memory: &Arc<MemoryPool>) -> Self {
        let windows = LruMap::new(memory, Tier::Order, Some(MAX_IDLE_TIME));
        Self { input, memory: Arc::clone(memory), windows }
    }

    /// The records at some positions of an epoch.
    pub fn pick(&self, epoch: u64, positions: &[Range<u64>]) -> Picks {
        let mut windows = Vec::<WindowPicks>::new();
        // The slot of the first position of the last window's span.
        let mut first_slot = 0;
        for &Range { mut start, end } in positions {
            while start < end {
                let has_start = |last: &WindowPicks| {
                    (last.window_span.start..last.window_span.end).contains(&start)
                };
                if !windows.last().is_some_and(has_start) {
                    let Piece { window: id, slots, positions } =
                        self.input.order.piece_at(epoch, start);
                    first_slot = slots.start - (start - positions.start) as usize;
                    let window_span = Span { epoch, start: positions.start, end: positions.end };
                    let (window, slots) = (self.window(id), Vec::new());
                    windows.push(WindowPicks {
                        id,
                        window,
                        window_span,
                        last_position: start,
                        slots,
                        positions: 0,
                    });
                }
                let picks = windows.last_mut().expect("the window of `start` is last");
                let stop = end.min(picks.window_span.end);
                let slot =
                    |position: u64| first_slot + (position - picks.window_span.start) as usize;
                picks.window.append_slots(slot(start)..slot(stop), &mut picks.slots);
                (picks.last_position, picks.positions) = (stop - 1, picks.slots.len() as u64);
                start = stop;
            }
        }
        let mut records = Vec::with_capacity(windows.iter().map(|picks| picks.slots.len()).sum());
        for picks in &windows {
            self.windows.mark_served(picks.id, picks.positions, picks.window.len());
            records.extend(picks.slots.iter().map(|&slot| picks.window.record(slot)));
        }
        Picks { epoch, records, windows }
    }

    fn window(&self, id: WindowId) -> Arc<Window> {
        let cell = self.windows.get_or_insert_with(id, OnceLock::new);
        let order = cell.get_or_init(|| {
            let order_bytes = self.input.read.order_bytes.max(1);
            self.windows.shrink_to((admitted_bytes(self.memory.limit()) / order_bytes) as usize);
            self.windows.shrink_idle_to(MAX_IDLE_WINDOWS, IN_USE_FOR);
            let window = self.input.order.window(id);
            let _reservation = self.memory.charge(Consumer::Windows, window.held_bytes() as u64);
            WindowOrder { window: Arc::new(window), _reservation }
        });
        Arc::clone(&order.window)
    }
}

#[cfg(test)]
#[allow(clippy::single_range_in_vec_init)]
mod tests {
    use super::*;
    use crate::testing::{plan, span};

    const SHUFFLE: &str = "{ kind = 'shuffle', buffer_size = 20, block_size = 5 }";

    #[test]
    fn picks_follow_the_order_across_windows_and_leave_no_finished_window_behind() {
        let (plan, memory) = (plan(SHUFFLE, &[60, 40], false), MemoryPool::new(1 << 20));
        let picker = Picker::new(Arc::clone(&plan.inputs[0]), &memory);
        let picks = picker.pick(0, &[0..45]);
        assert_eq!(picks.records, plan.records(span(0..45)));
        assert_eq!(
            picks.windows.iter().map(|own| own.slots.len()).collect::<Vec<_>>(),
            [20, 20, 5]
        );
        assert_eq!(memory.used(), picks.windows[2].window.held_bytes() as u64);
        picker.pick(0, &[45..60]);
        assert_eq!(memory.used(), 0);
    }

    #[test]
    fn a_filter_keeps_records_and_slots_in_step() {
        let plan = plan(SHUFFLE, &[100], false);
        let picker = Picker::new(Arc::clone(&plan.inputs[0]), &MemoryPool::new(1 << 20));
        let picks = picker.pick(0, &[10..50]);
        let some = picks.filter(|index| [3, 4, 35].contains(&index));
        assert_eq!(some.records, [3, 4, 35].map(|index| picks.records[index]));
        let of_slots = |own: &WindowPicks| -> Vec<_> {
            own.slots.iter().map(|&slot| own.window.record(slot)).collect()
        };
        assert_eq!(some.windows.iter().flat_map(of_slots).collect::<Vec<_>>(), some.records);
        assert_eq!(some.windows.len(), 2);
    }
}
