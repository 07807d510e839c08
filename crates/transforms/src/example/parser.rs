//! Parses a run of Examples into columns.
//!
//! A writer nearly always repeats its key order, so each entry is first tried as the key that stood
//! at the same index in the last record that began the same way. A miss costs a hash look-up, and an
//! unusual encoding the general reader. Every path gives the same result.

use forebay_columns::{Column, RowError, View, Views};
use parking_lot::Mutex;

use super::{
    Feature,
    builder::{self, Builder, Problem},
    keys::{Keys, Pattern, Window, short_key, string_range},
    orders::{Guess, Orders},
    sequence::check_is_no_list,
    wire::{self, Kind, MALFORMED, Malformed, Reader},
};
use crate::program::list;

/// Rows of single numbers are gathered this many at a time, then copied to their columns. Writing
/// to dozens of columns in turn would make them evict each other from the CPU's cache.
const TILE_ROWS: usize = 32;
/// Shuffled records lie anywhere in memory, so the CPU is asked for each this many rows ahead.
const PREFETCH_ROWS: usize = 4;

/// A parser of some features.
pub(crate) struct Parser {
    features: Vec<Feature>,
    patterns: Vec<Pattern>,
    keys: Keys,
    gives_only_numbers: bool,
    /// What earlier calls learned. A call takes one, so there are as many as threads.
    learned: Mutex<Vec<Orders>>,
}

/// What a record has shown of a feature so far. The last entry with its key counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Nothing,
    /// Its number is in the tile.
    Number,
    /// The place of its string is in the tile.
    String,
    /// Its message is yet to be read.
    Message,
}

impl Found {
    #[inline(always)]
    fn value_of(pattern: &Pattern) -> Self {
        if pattern.is_string() { Self::String } else { Self::Number }
    }
}

/// The state of one call.
struct Scan<'a> {
    found: Vec<Found>,
    messages: Vec<Reader<'a>>,
    tile: Vec<[u64; TILE_ROWS]>,
}

impl Parser {
    pub fn new(features: Vec<Feature>) -> Self {
        let patterns = features.iter().map(Pattern::new).collect();
        let gives_only_numbers = features.iter().all(|feature| feature.kind != Kind::Bytes);
        Self {
            keys: Keys::new(&features),
            patterns,
            features,
            gives_only_numbers,
            learned: Mutex::default(),
        }
    }

    pub fn features(&self) -> &[Feature] {
        &self.features
    }

    pub fn gives_only_numbers(&self) -> bool {
        self.gives_only_numbers
    }

    /// A column for each feature. Byte strings point into `records`.
    pub fn parse(&self, records: &Views) -> Result<Vec<Column>, RowError> {
        // Predictions only save time, so they are never worth waiting for.
        let mut orders = self.learned.try_lock().and_then(|mut all| all.pop()).unwrap_or_default();
        let columns = self.parse_with(records, &mut orders);
        if let Some(mut all) = self.learned.try_lock() {
            all.push(orders);
        }
        columns
    }

    fn parse_with(&self, records: &Views, orders: &mut Orders) -> Result<Vec<Column>, RowError> {
        let count = self.features.len();
        let mut builders: Vec<_> = self.features.iter().map(|f| Builder::new(f, records)).collect();
        let is_number: Vec<_> = self.features.iter().map(Feature::is_one_number).collect();
        let mut scan = Scan {
            found: vec![Found::Nothing; count],
            messages: vec![Reader::default(); count],
            tile: vec![[0; TILE_ROWS]; count],
        };
        for (tile, views) in records.views.chunks(TILE_ROWS).enumerate() {
            for (cell, view) in views.iter().enumerate() {
                let row = tile * TILE_ROWS + cell;
                records.prefetch(row + PREFETCH_ROWS);
                let record = Reader::new(&records.buffers[view.buffer as usize], view.range());
                scan.found.fill(Found::Nothing);
                self.scan(record, cell, orders, &mut scan)
                    .map_err(|_| RowError::new(row, MALFORMED))?;
                if scan.found.iter().fold(true, |all, &found| all & (found == Found::Number)) {
                    continue;
                }
                for (slot, &found) in scan.found.iter().enumerate() {
                    let message = match found {
                        Found::Number => continue,
                        Found::String => {
                            let range = string_range(scan.tile[slot][cell]);
                            builders[slot].push_string(View::new(view.buffer, range));
                            continue;
                        }
                        Found::Message => scan.messages[slot],
                        Found::Nothing => {
                            check_is_no_list(&self.features[slot], record)
                                .map_err(|problem| RowError::new(row, problem))?;
                            Reader::default()
                        }
                    };
                    let feature = &self.features[slot];
                    let read = if is_number[slot] {
                        builder::one_number(feature, message).map(|n| scan.tile[slot][cell] = n)
                    } else {
                        builders[slot].push(message, view.buffer)
                    };
                    read.map_err(|problem| RowError::new(row, explain(problem, feature, record)))?;
                }
            }
            for slot in (0..count).filter(|&slot| is_number[slot]) {
                builders[slot].push_numbers(&scan.tile[slot][..views.len()]);
            }
        }
        Ok(builders.into_iter().map(|builder| builder.finish(records)).collect())
    }

    /// Finds the features in one record.
    #[inline]
    fn scan<'a>(
        &self,
        mut record: Reader<'a>,
        cell: usize,
        orders: &mut Orders,
        scan: &mut Scan<'a>,
    ) -> Result<(), Malformed> {
        while let Some(mut entries) = record.message()? {
            let (way, mut index) = (Orders::way(entries), 0);
            loop {
                index += self.predicted(&mut entries, orders.from(way, index), cell, scan);
                let is_at_end =
                    entries.buffer.len().saturating_sub(entries.at) <= size_of::<Window>();
                if !entries.is_empty() && is_at_end && self.gives_only_numbers {
                    index +=
                        self.predicted_at_end(&mut entries, orders.from(way, index), cell, scan);
                }
                if entries.at > entries.end {
                    return Err(Malformed);
                }
                if entries.is_empty() {
                    break;
                }
                orders.learn(way, index, self.unpredicted(&mut entries, cell, scan)?);
                index += 1;
            }
        }
        Ok(())
    }

    /// Reads entries for as long as they are the values and unwanted keys predicted, and counts
    /// them. The last may run past the end of `entries`.
    // On its own, the loop keeps its state in registers.
    #[inline(never)]
    fn predicted(
        &self,
        entries: &mut Reader,
        order: &[Guess],
        cell: usize,
        scan: &mut Scan,
    ) -> usize {
        let Reader { buffer, mut at, end } = *entries;
        let (found, cell) = (&mut scan.found[..], cell % TILE_ROWS);
        let tile = &mut scan.tile[..found.len()];
        let Some(last) = buffer.len().checked_sub(size_of::<Window>()) else { return 0 };
        let (end, mut count) = (end.min(last), 0);
        for Guess { pattern, slot } in order {
            if at >= end {
                break;
            }
            let Some(window) = buffer[at..].first_chunk() else { break };
            let slot = *slot as usize;
            if pattern.is_unwanted() {
                if !pattern.skips(window) {
                    break;
                }
            } else if pattern.matches(window, || self.features[slot].name.as_bytes())
                && let Some(bits) = pattern.value(window, at)
            {
                (found[slot], tile[slot][cell]) = (Found::value_of(pattern), bits);
            } else {
                break;
            }
            at += 2 + usize::from(window[1]);
            count += 1;
        }
        entries.at = at;
        count
    }

    /// As [`Self::predicted`], for entries so near the end of their buffer that no window fits.
    /// It reads a copy, into which no string could point.
    fn predicted_at_end(
        &self,
        entries: &mut Reader,
        order: &[Guess],
        cell: usize,
        scan: &mut Scan,
    ) -> usize {
        let mut padded = [0; 2 * size_of::<Window>()];
        let len = entries.bytes().len();
        padded[..len].copy_from_slice(entries.bytes());
        let mut copy = Reader::new(&padded, 0..len);
        let count = self.predicted(&mut copy, order, cell, scan);
        entries.at += copy.at;
        count
    }

    /// Reads one entry, and says how to recognise it next time.
    #[inline]
    fn unpredicted<'a>(
        &self,
        entries: &mut Reader<'a>,
        cell: usize,
        scan: &mut Scan<'a>,
    ) -> Result<Guess, Malformed> {
        let name = |slot: usize| self.features[slot].name.as_bytes();
        let guess = |slot: usize| Guess { pattern: self.patterns[slot], slot: slot as u32 };
        if let Some(window) = entries.buffer[entries.at..].first_chunk()
            && let Some(key) = short_key(window)
        {
            let len = 2 + usize::from(window[1]);
            match self.keys.find(key, |slot| self.patterns[slot].matches(window, || name(slot))) {
                Some(slot) => {
                    let pattern = &self.patterns[slot];
                    if let Some(bits) = pattern.value(window, entries.at) {
                        (scan.found[slot], scan.tile[slot][cell]) =
                            (Found::value_of(pattern), bits);
                        entries.at += len;
                        return Ok(guess(slot));
                    }
                }
                None => {
                    let pattern = Pattern::unwanted(window);
                    if pattern.skips(window) {
                        entries.at += len;
                        let shadows = self.keys.shadows(&pattern);
                        return Ok(if shadows { Guess::NONE } else { Guess { pattern, slot: 0 } });
                    }
                }
            }
        }
        let Some(entry) = entries.message()? else { return Ok(Guess::NONE) };
        let (key, message) = entry.entry()?;
        let slot = self.keys.find(key, |slot| name(slot) == key);
        if let Some(slot) = slot {
            (scan.found[slot], scan.messages[slot]) = (Found::Message, message);
        }
        Ok(slot.map_or(Guess::NONE, guess))
    }
}

#[cold]
fn explain(problem: Problem, feature: &Feature, record: Reader) -> String {
    let name = &feature.name;
    if let Problem::Other(why) = problem {
        return format!("feature {name:?}: {why}");
    }
    let entries = wire::entries(record).unwrap_or_default();
    if entries.iter().any(|(key, _)| *key == name.as_bytes()) {
        return format!("feature {name:?} has no value; give it a default");
    }
    let mut keys: Vec<_> = entries.iter().map(|(key, _)| String::from_utf8_lossy(key)).collect();
    keys.sort();
    keys.dedup();
    // The likeliest names go first, since a long list is cut short.
    let short = |text: &str| text.chars().take(100).collect::<String>();
    keys.sort_by_cached_key(|key| strsim::levenshtein(&short(key), &short(name)));
    let keys: Vec<_> = keys.iter().map(|key| format!("{:?}", short(key))).collect();
    format!(
        "feature {name:?} is missing; the record has {}; mend the name or give it a default",
        list(&keys)
    )
}
