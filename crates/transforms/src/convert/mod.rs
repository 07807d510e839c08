//! Changes of a field's dtype, layout and values that keep its size. These may run on the trainer.

mod axes;
mod blend;
mod erase;
mod kernels;
mod lookup;
pub(crate) mod number;
mod passes;

use std::sync::Arc;

use forebay_columns::{Column, Dense, RowError, Table, Values};
use forebay_plan::{DType, Shape};

pub use self::lookup::Lookup;
use self::passes::{Numbers, Pass, Passes};
pub(crate) use self::{
    axes::{planar_axis, transpose_shape},
    blend::blend,
    erase::{DrawKeys, Eraser},
    kernels::Affine,
};
use crate::{
    context::{StageRef, Stopwatch, fault, take_column},
    rows,
    scope::Type,
};

/// The work of one `cast`, `normalize`, `channels_first` or `random_erasing`.
pub(crate) struct Convert {
    /// The field's type before it, if that is known.
    pub input: Option<Type>,
    pub change: Change,
}

pub(crate) enum Change {
    /// `planar` says that channels come before the height and width, rather than last.
    Numbers {
        dtype: DType,
        affine: Affine,
        planar: bool,
    },
    ChannelsFirst,
    Erase(Eraser),
}

impl Convert {
    pub fn is_random(&self) -> bool {
        matches!(self.change, Change::Erase(_))
    }

    /// Whether it gives a value for every array of its input type.
    fn never_fails(&self) -> bool {
        let Some(Type { dtype: from, shape: Shape::Array(dims), .. }) = &self.input else {
            return false;
        };
        let (to, affine, planar) = match &self.change {
            Change::Numbers { dtype, affine, planar } => (dtype, affine, planar),
            Change::ChannelsFirst => return true,
            Change::Erase(eraser) => return eraser.fits(dims),
        };
        let channels = if *planar { dims.get(planar_axis(dims.len())) } else { dims.last() };
        let widens = || number::int_holds(*to, *from);
        // Scalars may be missing, and are too small to matter.
        channels.is_some_and(|&dim| affine.channels() == 1 || dim == Some(affine.channels()))
            && (to.is_float() || (!from.is_float() && affine.is_identity() && widens()))
    }
}

/// Consecutive conversions of one field, run on each row while it is in the CPU's cache.
pub(crate) struct Conversion {
    pub field: Arc<str>,
    pub converts: Vec<(StageRef, Convert)>,
}

impl Conversion {
    pub fn input(&self) -> Option<&Type> {
        self.converts.first()?.1.input.as_ref()
    }

    /// Whether `next` can join it. An image of two dimensions has no channels to move, so constants
    /// that follow its last dimension could not follow it to the front.
    pub fn can_take(&self, next: &Convert) -> bool {
        let shape = next.input.as_ref().map(|input| &input.shape);
        !matches!(next.change, Change::ChannelsFirst)
            || matches!(shape, Some(Shape::Array(dims)) if dims.len() >= 3)
            || self.numbers().all(|step| step.affine.channels() == 1)
    }

    /// Takes off what follows the last point at which the field is narrowest, if that cannot fail.
    pub fn split_off_widening(&mut self) -> Option<Self> {
        let mut narrowest = self.output(self.input()?.dtype).size();
        let mut cut = None;
        for (index, (_, convert)) in self.converts.iter().enumerate().rev() {
            let Some(input) = convert.input.as_ref().filter(|_| convert.never_fails()) else {
                break;
            };
            if input.dtype.size() < narrowest {
                (narrowest, cut) = (input.dtype.size(), Some(index));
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

    /// The columns that its random stages read.
    pub fn draw_keys(&self) -> impl Iterator<Item = DrawKeys> {
        self.converts.iter().filter(|(_, c)| c.is_random()).map(|(origin, _)| DrawKeys(*origin))
    }

    pub fn run(&self, table: &mut Table, stopwatch: &mut Stopwatch) -> Result<(), RowError> {
        let first = self.converts[0].0;
        let index = table.columns.iter().take_while(|(name, _)| *name != self.field).count();
        let column = take_column(table, &self.field).map_err(|error| first.annotate(error))?;
        let take = |keys: DrawKeys| take_column(table, &keys.name());
        let keys = self.draw_keys().map(take).collect::<Result<Vec<_>, _>>()?;
        let converted = self.column(column, &keys);
        stopwatch.lap(self.numbers().next().map_or(first, |step| step.origin).index);
        table.columns.insert(index.min(table.columns.len()), (self.field.clone(), converted?));
        Ok(())
    }

    fn output(&self, input: DType) -> DType {
        self.numbers().last().map_or(input, |step| step.dtype)
    }

    fn numbers(&self) -> impl Iterator<Item = Numbers<'_>> {
        let transposes = self.transposer().is_some();
        self.converts
            .iter()
            .filter_map(move |(origin, convert)| Numbers::new(*origin, convert, transposes))
    }

    /// Channels are moved first, while the values are narrow.
    fn passes<'a>(&'a self, keys: &'a [Column]) -> Vec<(StageRef, Pass<'a>)> {
        let (transposer, mut keys) = (self.transposer(), keys.iter());
        let mut passes = Vec::from_iter(transposer.map(|origin| (origin, Pass::Planes)));
        for (origin, convert) in &self.converts {
            let pass = match &convert.change {
                Change::Erase(eraser) => {
                    let planar = eraser.planar || transposer.is_some();
                    keys.next().map(|keys| Pass::Erase { eraser, keys, planar })
                }
                _ => Numbers::new(*origin, convert, transposer.is_some()).map(Pass::Numbers),
            };
            passes.extend(pass.map(|pass| (*origin, pass)));
        }
        passes
    }

    fn transposer(&self) -> Option<StageRef> {
        let found = self.converts.iter().find(|(_, c)| matches!(c.change, Change::ChannelsFirst));
        found.map(|(origin, _)| *origin)
    }

    fn column(&self, mut column: Column, keys: &[Column]) -> Result<Column, RowError> {
        let null = rows::first_null(&column);
        let by_row = self.transposer().is_some()
            || !keys.is_empty()
            || self.numbers().any(|step| step.planar);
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
                *ragged.items = self.column(*ragged.items, keys).map_err(in_row)?;
                Values::Ragged(ragged)
            }
            Values::Dense(dense) if dense.shape.len() == 1 && !by_row => {
                Values::Dense(self.whole(dense, nulls.as_deref())?)
            }
            _ if null.is_some() && !floats => {
                let error = rows::missing(null.unwrap_or(0), &self.field);
                return Err(self.converts[0].0.annotate(error));
            }
            Values::Dense(dense)
                if !by_row && (self.converts.len() == 1 || dense.shape[0] == 0) =>
            {
                Values::Dense(self.whole(dense, None)?)
            }
            _ => Passes::new(self.passes(keys)).run(&column, &self.field)?.values,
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
                .map_err(|(at, why)| step.origin.annotate(fault(at / row_len, &self.field, why)))?;
            dense = out;
        }
        let nan = forebay_columns::missing_number(dense.dtype);
        blank(&mut dense, &nan);
        Ok(dense)
    }
}
