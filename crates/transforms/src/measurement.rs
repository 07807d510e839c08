//! Collects what is measured of a chunk's records into its [`Measurement`].

use std::collections::{BTreeSet, HashMap};

use forebay_columns::{Column, Table, Values as ColumnValues};
use forebay_plan::{
    Error, Result, Stage,
    view::{BadRecords, MAX_CLASSES, Measurement, NO_VALUE, Values, hash_value},
};

use crate::stages::{measure::VALUE, pack_sequences::list_len};

/// Longer values are no classes, and would swell a job's definition.
const MAX_CLASS_BYTES: usize = 256;

/// Takes a chunk's records in order.
pub struct MeasurementBuilder {
    values: Collected,
    bad: BadRecords,
}

enum Collected {
    Kept(Vec<bool>),
    Hashes {
        seed: u64,
        hashes: Vec<u16>,
    },
    Classes {
        field: String,
        numbers: HashMap<Vec<u8>, u16>,
        classes: Vec<u16>,
    },
    Lengths(Vec<f32>),
    /// The tokens in `field`, and the other lists that some record has more or fewer items in.
    Tokens {
        field: String,
        counts: Vec<u32>,
        unequal: BTreeSet<String>,
    },
    /// Where sliding windows begin. `run` is the value of the last records, and how many they are.
    Starts {
        size: u64,
        stride: u64,
        starts: Vec<bool>,
        run: (Vec<u8>, u64),
    },
}

impl MeasurementBuilder {
    /// For a stage that [is measured](forebay_plan::stages::Declaration::is_measured).
    pub fn new(stage: &Stage) -> Self {
        let values = match stage {
            Stage::RandomSplit(split) => Collected::Hashes { seed: split.seed, hashes: Vec::new() },
            Stage::Balance(balance) => Collected::Classes {
                field: balance.field.clone(),
                numbers: HashMap::new(),
                classes: Vec::new(),
            },
            Stage::Bucket(_) => Collected::Lengths(Vec::new()),
            Stage::PackSequences(pack) => Collected::Tokens {
                field: pack.field.clone(),
                counts: Vec::new(),
                unequal: BTreeSet::new(),
            },
            Stage::SlidingWindow(own) => Collected::Starts {
                size: own.size,
                stride: own.stride,
                starts: Vec::new(),
                run: (Vec::new(), 0),
            },
            _ => Collected::Kept(Vec::new()),
        };
        Self { values, bad: BadRecords::default() }
    }

    /// Takes `count` records that a filter is known to keep, or not to, without reading them.
    pub fn add_decided(&mut self, is_kept: bool, count: u64) {
        if let Collected::Kept(kept) = &mut self.values {
            kept.resize(kept.len() + count as usize, is_kept);
        }
    }

    /// Takes the next records. `table` has the valid ones, as a
    /// [measuring](crate::Program::for_measuring) program left them, and `skipped` the others' errors.
    pub fn add(&mut self, is_valid: &[bool], table: &Table, skipped: &[Error]) -> Result<()> {
        let first = skipped.iter().min_by_key(|error| (error.path(), error.record()));
        self.bad
            .add(BadRecords { count: skipped.len() as u64, first: first.map(Error::to_string) });
        if let Collected::Tokens { field, counts, unequal } = &mut self.values {
            let lens = |name| (0..table.rows).map(move |row| list_len(table, name, row));
            let differing = table.columns.iter().filter(|(name, _)| !lens(name).eq(lens(field)));
            unequal.extend(differing.map(|(name, _)| name.to_string()));
            let mut lens = lens(field);
            for &is_valid in is_valid {
                let len = if is_valid { lens.next().flatten() } else { Some(0) };
                counts.push(len.and_then(|len| len.try_into().ok()).ok_or_else(|| {
                    Error::data(format!("field {field:?} is not a list of under 2^32 numbers"))
                })?);
            }
            return Ok(());
        }
        let column = table.get(VALUE);
        let mut values = (0..table.rows).filter_map(|row| Some(value_bytes(column?, row)));
        is_valid
            .iter()
            .try_for_each(|&is_valid| self.values.push(is_valid.then(|| values.next()).flatten()))
    }

    /// How many records were bad so far.
    pub fn bad_count(&self) -> u64 {
        self.bad.count
    }

    /// The measurement.
    pub fn finish(self) -> Measurement {
        let values = match self.values {
            Collected::Kept(kept) | Collected::Starts { starts: kept, .. } => {
                Values::Kept(kept.into_iter().collect())
            }
            Collected::Hashes { hashes, .. } => Values::Hashes(hashes),
            Collected::Lengths(lengths) => Values::Lengths(lengths),
            Collected::Tokens { counts, unequal, .. } => {
                Values::Tokens(unequal.into_iter().collect(), counts)
            }
            Collected::Classes { numbers, classes, .. } => {
                let mut names = vec![String::new(); numbers.len()];
                for (text, number) in numbers {
                    names[usize::from(number)] = String::from_utf8(text)
                        .unwrap_or_else(|bytes| bytes.as_bytes().escape_ascii().to_string());
                }
                Values::Classes(names, classes)
            }
        };
        Measurement { values, bad: self.bad }
    }
}

fn value_bytes(column: &Column, row: usize) -> &[u8] {
    match &column.values {
        ColumnValues::Strings(strings) => strings.views.get(row),
        _ => column.array(row).map_or(&[], |(bytes, _)| bytes),
    }
}

impl Collected {
    /// Takes one record's value, or `None` for a bad record.
    fn push(&mut self, value: Option<&[u8]>) -> Result<()> {
        match self {
            Self::Tokens { .. } => unreachable!("tokens are counted a table at a time"),
            Self::Kept(kept) => kept.push(value == Some(&[1])),
            Self::Hashes { seed, hashes } => {
                hashes.push(value.map_or(NO_VALUE, |text| hash_value(*seed, text)))
            }
            Self::Lengths(lengths) => lengths.push(value.map_or(0.0, bytemuck::pod_read_unaligned)),
            Self::Classes { field, numbers, classes } => classes.push(match value {
                None => NO_VALUE,
                Some(text) => match numbers.get(text) {
                    Some(&number) => number,
                    None if numbers.len() == MAX_CLASSES || text.len() > MAX_CLASS_BYTES => {
                        return Err(too_many_classes(field));
                    }
                    None => {
                        let number = numbers.len() as u16;
                        numbers.insert(text.to_vec(), number);
                        number
                    }
                },
            }),
            Self::Starts { size, stride, starts, run: (text, len) } => {
                match value {
                    None => *len = 0,
                    Some(value) if value == text => *len += 1,
                    Some(value) => (*text, *len) = (value.to_vec(), 1),
                }
                starts.push(false);
                // The window that ends with this record.
                if len.checked_sub(*size).is_some_and(|before| before % *stride == 0) {
                    let start = starts.len() - *size as usize;
                    starts[start] = true;
                }
            }
        }
        Ok(())
    }
}

/// The error for a field that `balance` cannot take.
pub fn too_many_classes(field: &str) -> Error {
    Error::pipeline(format!(
        "field {field:?} has more than {MAX_CLASSES} values, or one of over {MAX_CLASS_BYTES} bytes; \
         balance by a label"
    ))
}
