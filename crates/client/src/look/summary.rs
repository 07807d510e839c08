//! The statistics of `describe`.
//!
//! Each short run of values gets its mean first, and then its squared deviations from that. Runs are
//! merged by Chan's formula, so no large sums of squares are ever subtracted.

use std::{convert::identity, sync::Arc};

use bytemuck::Pod;
use forebay_columns::{Column, Table, Values};
use forebay_plan::{DType, Result, Schema};
use half::{bf16, f16};

/// A run of this many values stays in the CPU's nearest cache between its passes.
const RUN_VALUES: usize = 2048;
/// Separate sums, which the CPU can add side by side.
const LANES: usize = 8;

/// One field's statistics. Each element of an array or a list is a value.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FieldSummary {
    /// The field.
    pub name: String,
    /// The values that are present.
    pub count: u64,
    /// The values that are missing or NaN. A missing list counts as one.
    pub nulls: u64,
    /// Whether it holds numbers. Booleans count as 0 and 1.
    pub is_numeric: bool,
    /// The least number, if there is any.
    pub min: Option<Number>,
    /// The greatest number.
    pub max: Option<Number>,
    /// The mean of the numbers.
    pub mean: Option<f64>,
    /// Their population standard deviation, which divides by `count`.
    pub std: Option<f64>,
}

/// A value of any numeric field, exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// An integer or a boolean.
    Int(i128),
    /// A floating-point number.
    Float(f64),
}

impl Number {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    fn is_below(self, other: Self) -> bool {
        match (self, other) {
            (Self::Int(own), Self::Int(other)) => own < other,
            _ => self.to_f64() < other.to_f64(),
        }
    }
}

/// The statistics so far of each field.
pub(super) struct Summaries(Vec<(Arc<str>, Tally)>);

impl Summaries {
    /// Lists the fields that are known beforehand, so that even an empty epoch has them.
    pub fn of_no_records(schema: Option<&Schema>, mask: Option<&str>) -> Self {
        let fields = schema.iter().flat_map(|schema| &schema.fields);
        let fields = fields.filter(|field| Some(field.name.as_str()) != mask);
        Self(fields.map(|field| (field.name.as_str().into(), Tally::new(field.dtype))).collect())
    }

    /// Those of a table. If it has the field `mask`, only the rows where that is true count.
    pub fn of(table: &Table, mask: Option<&str>) -> Result<Self> {
        let flags = mask.and_then(|mask| table.get(mask)).filter(|own| own.dtype() == DType::Bool);
        if let (Some(mask), Some(flags)) = (mask, flags) {
            let is_record = |row: &usize| flags.array(*row).is_none_or(|(flag, _)| flag != [0]);
            let rows = (0..table.rows).filter(is_record).map(|row| (0, row as u32));
            let mut records = Table::gather(&[table], &rows.collect::<Vec<_>>())?;
            records.remove(mask);
            return Self::of(&records, None);
        }
        let columns = table.columns.iter();
        Ok(Self(columns.map(|(name, column)| (Arc::clone(name), Tally::of(column))).collect()))
    }

    pub fn merge(&mut self, other: Self) {
        for (index, (name, tally)) in other.0.into_iter().enumerate() {
            // Only a `map` can give one record other fields than the next.
            let known = match self.0.get(index) {
                Some((own, _)) if *own == name => Some(index),
                _ => self.0.iter().position(|(own, _)| *own == name),
            };
            match known {
                Some(index) => self.0[index].1.merge(tally),
                None => self.0.push((name, tally)),
            }
        }
    }

    pub fn finish(self) -> Vec<FieldSummary> {
        let summary = |(name, tally): (Arc<str>, Tally)| FieldSummary {
            name: name.to_string(),
            count: tally.count,
            nulls: tally.nulls,
            is_numeric: tally.is_numeric,
            min: tally.moments.map(|moments| moments.min),
            max: tally.moments.map(|moments| moments.max),
            mean: tally.moments.map(Moments::mean),
            std: tally.moments.map(Moments::std),
        };
        self.0.into_iter().map(summary).collect()
    }
}

struct Tally {
    count: u64,
    nulls: u64,
    is_numeric: bool,
    moments: Option<Moments>,
}

impl Tally {
    fn new(dtype: DType) -> Self {
        Self { count: 0, nulls: 0, is_numeric: dtype.size().is_some(), moments: None }
    }

    fn of(column: &Column) -> Self {
        let mut tally = Self::new(column.dtype());
        let missing_rows = column.nulls.iter().flatten().filter(|&&is_null| is_null).count();
        match &column.values {
            Values::Strings(_) => {
                tally.count = (column.rows() - missing_rows) as u64;
                tally.nulls = missing_rows as u64;
            }
            Values::Ragged(ragged) => {
                tally = Self::of(&ragged.items);
                tally.nulls += missing_rows as u64;
            }
            Values::Dense(dense) if missing_rows == 0 => {
                tally.add_numbers(dense.dtype, std::iter::once(&dense.data[..]));
            }
            Values::Dense(_) | Values::Arrays(_) => {
                let arrays = |is_null: bool| {
                    let rows =
                        (0..column.rows()).filter(move |&row| column.is_null(row) == is_null);
                    rows.filter_map(|row| column.array(row))
                };
                for (_, shape) in arrays(true) {
                    tally.nulls += shape.iter().product::<usize>().max(1) as u64;
                }
                tally.add_numbers(column.dtype(), arrays(false).map(|(bytes, _)| bytes));
            }
        }
        tally
    }

    fn add_numbers<'a>(&mut self, dtype: DType, arrays: impl Iterator<Item = &'a [u8]>) {
        match dtype {
            DType::Bool | DType::U8 => self.add_arrays(arrays, identity::<u8>),
            DType::I8 => self.add_arrays(arrays, identity::<i8>),
            DType::U16 => self.add_arrays(arrays, identity::<u16>),
            DType::I16 => self.add_arrays(arrays, identity::<i16>),
            DType::U32 => self.add_arrays(arrays, identity::<u32>),
            DType::I32 => self.add_arrays(arrays, identity::<i32>),
            DType::U64 => self.add_arrays(arrays, identity::<u64>),
            DType::I64 => self.add_arrays(arrays, identity::<i64>),
            DType::F16 => self.add_arrays(arrays, f16::to_f32_const),
            DType::BF16 => self.add_arrays(arrays, bf16::to_f32_const),
            DType::F32 => self.add_arrays(arrays, identity::<f32>),
            DType::F64 => self.add_arrays(arrays, identity::<f64>),
            DType::Bytes | DType::Str => unreachable!("arrays hold numbers"),
        }
    }

    /// `widen` spares the passes over a run from converting 16-bit floats again and again.
    fn add_arrays<'a, Stored: Pod, T: Value>(
        &mut self,
        arrays: impl Iterator<Item = &'a [u8]>,
        widen: impl Fn(Stored) -> T,
    ) {
        let mut run = Vec::<T>::with_capacity(2 * RUN_VALUES);
        for bytes in arrays.flat_map(|array| array.chunks(RUN_VALUES * size_of::<Stored>())) {
            let stored = bytes.chunks_exact(size_of::<Stored>()).map(bytemuck::pod_read_unaligned);
            run.extend(stored.map(&widen));
            if run.len() >= RUN_VALUES {
                self.drain_run(&mut run);
            }
        }
        self.drain_run(&mut run);
    }

    fn drain_run<T: Value>(&mut self, run: &mut Vec<T>) {
        let nans = run.iter().filter(|value| value.is_nan()).count();
        if nans > 0 {
            run.retain(|value| !value.is_nan());
        }
        let (count, moments) = (run.len() as u64, Moments::of(run));
        self.merge(Self { count, nulls: nans as u64, is_numeric: true, moments });
        run.clear();
    }

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.nulls += other.nulls;
        self.is_numeric |= other.is_numeric;
        self.moments = match (self.moments, other.moments) {
            (Some(own), Some(other)) => Some(own.merged(other)),
            (own, other) => own.or(other),
        };
    }
}

/// The statistics of one or more numbers.
#[derive(Clone, Copy)]
struct Moments {
    count: f64,
    min: Number,
    max: Number,
    /// Integers are measured from one of their own, as an `f64` cannot tell large neighbours apart.
    /// For floats it is 0.
    origin: i128,
    mean_from_origin: f64,
    /// The sum of the squared deviations from the mean.
    squares: f64,
}

impl Moments {
    fn of<T: Value>(values: &[T]) -> Option<Self> {
        let first = *values.first()?;
        let (mut min, mut max) = (first, first);
        for &value in values {
            min = if value < min { value } else { min };
            max = if value > max { value } else { max };
        }
        let count = values.len() as f64;
        let mean_from_origin = sum(values, |value| value.above_origin(min)) / count;
        let squares = sum(values, |value| (value.above_origin(min) - mean_from_origin).powi(2));
        let (min, max) = (min.number(), max.number());
        let origin = if let Number::Int(min) = min { min } else { 0 };
        Some(Self { count, min, max, origin, mean_from_origin, squares })
    }

    fn merged(self, other: Self) -> Self {
        let count = self.count + other.count;
        let gap =
            (other.origin - self.origin) as f64 + (other.mean_from_origin - self.mean_from_origin);
        let share = other.count / count;
        Self {
            count,
            min: if other.min.is_below(self.min) { other.min } else { self.min },
            max: if self.max.is_below(other.max) { other.max } else { self.max },
            origin: self.origin,
            mean_from_origin: self.mean_from_origin + gap * share,
            squares: self.squares + other.squares + gap * gap * self.count * share,
        }
    }

    fn mean(self) -> f64 {
        let (min, max) = (self.min.to_f64(), self.max.to_f64());
        // Merging would turn an infinite mean into NaN.
        if min.is_infinite() || max.is_infinite() {
            return min + max;
        }
        self.origin as f64 + self.mean_from_origin
    }

    fn std(self) -> f64 {
        (self.squares / self.count).sqrt()
    }
}

fn sum<T: Copy>(values: &[T], term: impl Fn(T) -> f64) -> f64 {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for group in groups {
        for (sum, &value) in sums.iter_mut().zip(group) {
            *sum += term(value);
        }
    }
    sums.into_iter().chain(rest.iter().map(|&value| term(value))).sum()
}

trait Value: Copy + PartialOrd {
    fn number(self) -> Number;

    fn is_nan(&self) -> bool;

    /// Its distance from [`Moments::origin`], in a run whose least value is `min`.
    fn above_origin(self, min: Self) -> f64;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn number(self) -> Number {
                Number::Int(self.into())
            }

            fn is_nan(&self) -> bool {
                false
            }

            fn above_origin(self, min: Self) -> f64 {
                self.abs_diff(min) as f64
            }
        }
    )*};
}
integers!(u8, i8, u16, i16, u32, i32, u64, i64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn number(self) -> Number {
                Number::Float(self.into())
            }

            fn is_nan(&self) -> bool {
                <$type>::is_nan(*self)
            }

            fn above_origin(self, _: Self) -> f64 {
                self.into()
            }
        }
    )*};
}
floats!(f32, f64);
