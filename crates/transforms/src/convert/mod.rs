//! Changes of a field's dtype and layout.

mod kernels;
pub(crate) mod number;

use std::sync::Arc;

use forebay_columns::{Buffer, Column, Dense, RowError, Table, Values};
use forebay_plan::{DType, Shape};

pub(crate) use self::kernels::Affine;
use crate::{
    op::{Origin, Stopwatch, fault, take_column},
    rows::{self, RowWriter},
    scope::Type,
};

/// The work of one `cast`, `normalize` or `channels_first`.
pub(crate) struct Convert {
    /// The field's type before it, if that is known.
    pub input: Option<Type>,
    pub change: Change,
}

pub(crate) enum Change {
    /// `planar` says that channels are the first dimension rather than the last.
    Numbers {
        dtype: DType,
        affine: Affine,
        planar: bool,
    },
    ChannelsFirst,
}

impl Convert {
    /// Whether it gives a value for every array of its input type.
    fn never_fails(&self) -> bool {
        let Some(Type { dtype: from, shape: Shape::Array(dims), .. }) = &self.input else {
            return false;
        };
        let Change::Numbers { dtype: to, affine, planar } = &self.change else { return true };
        let channels = if *planar { dims.first() } else { dims.last() };
        let widens = || number::int_holds(*to, *from);
        // Scalars may be missing, and are too small to matter.
        channels.is_some_and(|&dim| affine.channels() == 1 || dim == Some(affine.channels()))
            && (to.is_float() || (!from.is_float() && affine.is_identity() && widens()))
    }
}

/// Consecutive conversions of one field, run on each row while it is in the CPU's cache.
pub(crate) struct Conversion {
    pub field: Arc<str>,
    pub converts: Vec<(Origin, Convert)>,
}

impl Conversion {
    pub fn input(&self) -> Option<&Type> {
        self.converts.first()?.1.input.as_ref()
    }

    /// Takes off what follows the last point at which the field is narrowest, if that cannot fail.
    pub fn split_off_widening(&mut self) -> Option<Self> {
        let mut narrowest = self.output(self.input()?.dtype).size();
        let mut cut = None;
        for (place, (_, convert)) in self.converts.iter().enumerate().rev() {
            let Some(input) = convert.input.as_ref().filter(|_| convert.never_fails()) else {
                break;
            };
            if input.dtype.size() < narrowest {
                (narrowest, cut) = (input.dtype.size(), Some(place));
            }
        }
        Some(Self { converts: self.converts.split_off(cut?), field: self.field.clone() })
    }

    pub fn describe(&self) -> String {
        let kinds: Vec<_> = self.converts.iter().map(|(origin, _)| origin.kind).collect();
        let types = self.input().map(|input| (input.dtype, self.output(input.dtype)));
        let types = types.filter(|(from, to)| from != to);
        let types = types.map(|(from, to)| format!(", {from} to {to}")).unwrap_or_default();
        let fused = if kinds.len() > 1 { ", in one pass" } else { "" };
        format!("{}: {}{types}{fused}", kinds.join(" + "), self.field)
    }

    pub fn run(&self, table: &mut Table, watch: &mut Stopwatch) -> Result<(), RowError> {
        let first = self.converts[0].0;
        let place = table.columns.iter().take_while(|(name, _)| *name != self.field).count();
        let column = take_column(table, &self.field).map_err(|error| first.blame(error))?;
        let converted = self.column(column);
        watch.lap(self.numbers().next().map_or(first, |step| step.origin).index);
        table.columns.insert(place, (self.field.clone(), converted?));
        Ok(())
    }

    fn output(&self, input: DType) -> DType {
        self.numbers().last().map_or(input, |step| step.dtype)
    }

    fn numbers(&self) -> impl Iterator<Item = Numbers<'_>> {
        let transposes = self.transposer().is_some();
        self.converts.iter().filter_map(move |(origin, convert)| match &convert.change {
            // Channels are moved first, while the values are narrow.
            Change::Numbers { dtype, affine, planar } => Some(Numbers {
                origin: *origin,
                dtype: *dtype,
                affine,
                planar: (*planar || transposes) && affine.channels() > 1,
            }),
            Change::ChannelsFirst => None,
        })
    }

    fn transposer(&self) -> Option<Origin> {
        let found = self.converts.iter().find(|(_, c)| matches!(c.change, Change::ChannelsFirst));
        found.map(|(origin, _)| *origin)
    }

    fn column(&self, mut column: Column) -> Result<Column, RowError> {
        let null = rows::first_null(&column);
        let by_row = self.transposer().is_some() || self.numbers().any(|step| step.planar);
        let floats = column.dtype().is_float() && self.numbers().all(|step| step.dtype.is_float());
        let nulls = column.nulls.take();
        if let Values::Arrays(arrays) = &column.values
            && arrays.common_shape().is_ok_and(<[usize]>::is_empty)
        {
            column = arrays.stack()?.into();
        }
        let values = match column.values {
            Values::Ragged(mut ragged) => {
                let in_row = |error: RowError| RowError {
                    row: rows::row_of_item(&ragged.offsets, error.row),
                    ..error
                };
                *ragged.items = self.column(*ragged.items).map_err(in_row)?;
                Values::Ragged(ragged)
            }
            Values::Dense(dense) if dense.shape.len() == 1 && !by_row => {
                Values::Dense(self.whole(dense, nulls.as_deref())?)
            }
            _ if null.is_some() && !floats => {
                let error = rows::missing(null.unwrap_or(0), &self.field);
                return Err(self.converts[0].0.blame(error));
            }
            Values::Dense(dense)
                if !by_row && (self.converts.len() == 1 || dense.shape[0] == 0) =>
            {
                Values::Dense(self.whole(dense, None)?)
            }
            _ => self.by_row(&column)?.values,
        };
        Ok(Column { values, nulls })
    }

    /// Converts all rows at once. Missing scalars stay missing.
    fn whole(&self, mut dense: Dense, nulls: Option<&[bool]>) -> Result<Dense, RowError> {
        let blank = |dense: &mut Dense, value: &[u8]| {
            let slots = dense.data.chunks_exact_mut(value.len()).zip(nulls.unwrap_or_default());
            slots.filter(|(_, null)| **null).for_each(|(slot, _)| slot.copy_from_slice(value));
        };
        for step in self.numbers() {
            let size = dense.dtype.size().unwrap_or(1);
            blank(&mut dense, &[0; 8][..size]);
            let mut out = Dense::stale(step.dtype, dense.shape.clone());
            let row_len = dense.shape[1..].iter().product::<usize>().max(1);
            step.apply(&dense.shape[1..], (&dense.data, dense.dtype), &mut out.data)
                .map_err(|(at, why)| step.origin.blame(fault(at / row_len, &self.field, why)))?;
            dense = out;
        }
        let nan = number::nan(dense.dtype);
        blank(&mut dense, &nan);
        Ok(dense)
    }

    fn by_row(&self, column: &Column) -> Result<Column, RowError> {
        let (steps, transposer): (Vec<_>, _) = (self.numbers().collect(), self.transposer());
        let (first, output) = (self.converts[0].0, self.output(column.dtype()));
        if let (Values::Dense(dense), 0) = (&column.values, column.rows()) {
            let mut shape = dense.shape[1..].to_vec();
            transposer.and_then(|_| transpose_shape(&mut shape));
            return Ok(Dense::stale(output, [vec![0], shape].concat()).into());
        }
        let mut writer = RowWriter::new(output, column.rows(), rows::is_uniform(column));
        let (mut shape, mut current, mut spare) =
            (Vec::new(), Buffer::default(), Buffer::default());
        for row in 0..column.rows() {
            let fail = |origin: Origin, why: String| origin.blame(fault(row, &self.field, why));
            let (data, dims) =
                column.array(row).ok_or_else(|| fail(first, "it does not hold numbers".into()))?;
            dims.clone_into(&mut shape);
            if let Some(origin) = transposer {
                let refuse = || fail(origin, format!("its shape {dims:?} is not that of an image"));
                transpose_shape(&mut shape).ok_or_else(refuse)?;
            }
            let out = writer.next(row, &shape).map_err(|why| fail(first, why))?;
            let (mut dtype, mut data) = (column.dtype(), data);
            let count = shape.iter().product::<usize>();
            if transposer.is_some() {
                let planes =
                    if steps.is_empty() { &mut *out } else { reuse(&mut current, data.len()) };
                kernels::to_planes(data, shape[0], dtype.size().unwrap_or(1), planes);
                data = &current;
            }
            let Some((last, earlier)) = steps.split_last() else { continue };
            for step in earlier {
                let between = reuse(&mut spare, count * step.dtype.size().unwrap_or(1));
                step.apply(&shape, (data, dtype), between).map_err(|e| fail(step.origin, e.1))?;
                std::mem::swap(&mut current, &mut spare);
                (data, dtype) = (&current, step.dtype);
            }
            last.apply(&shape, (data, dtype), out).map_err(|e| fail(last.origin, e.1))?;
        }
        Ok(writer.finish())
    }
}

struct Numbers<'a> {
    origin: Origin,
    dtype: DType,
    affine: &'a Affine,
    planar: bool,
}

impl Numbers<'_> {
    /// Converts one array of this shape, or with interleaved channels any number of them.
    fn apply(
        &self,
        shape: &[usize],
        (data, from): (&[u8], DType),
        out: &mut [u8],
    ) -> Result<(), (usize, String)> {
        let (to, channels) = (self.dtype, self.affine.channels());
        if data.is_empty() {
            return Ok(());
        }
        if channels > 1 && Some(&channels) != if self.planar { shape.first() } else { shape.last() }
        {
            return Err((0, format!("its shape {shape:?} does not have {channels} channels")));
        }
        let planes = if self.planar { channels } else { 1 };
        let slots = out.chunks_exact_mut(out.len() / planes);
        for (plane, (data, out)) in data.chunks_exact(data.len() / planes).zip(slots).enumerate() {
            (self.affine.apply(self.planar.then_some(plane), (data, from), (out, to)))
                .map_err(|(at, value)| (at, format!("{value} does not fit {to}")))?;
        }
        Ok(())
    }
}

/// HWC becomes CHW, and HW gains a channel.
pub(crate) fn transpose_shape<T: From<usize>>(shape: &mut Vec<T>) -> Option<()> {
    match shape.len() {
        2 => shape.insert(0, 1.into()),
        3 => shape.rotate_right(1),
        _ => return None,
    }
    Some(())
}

/// `len` stale bytes of a scratch buffer.
pub(crate) fn reuse(buffer: &mut Buffer, len: usize) -> &mut [u8] {
    buffer.truncate(0);
    buffer.extend_stale(len)
}
