//! Turns rows into framed Examples.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use forebay_columns::{
    Table,
    cell::{Cell, Number, Numbers},
};
use forebay_formats::{
    example::{self, BytesList, Example, FloatList, Int64List, Values},
    ledger::StoredField,
};
use forebay_image::Renderer;
use forebay_plan::{DType, Error, Field, Result, Schema, Shape};
use prost::Message;

use crate::{Settings, shrink::shrink};

/// Shared by all threads.
pub struct Encoder {
    /// Empty if records are copied as they are.
    fields: Vec<StoredField>,
    missing: Vec<AtomicBool>,
    rounded: Vec<AtomicBool>,
    settings: Settings,
    /// The images that it has made smaller.
    pub resized: AtomicU64,
}

impl Encoder {
    /// For records of this schema. TFRecord's own are copied as they are.
    pub fn new(schema: &Schema, is_tfrecord: bool, settings: &Settings) -> Result<Self> {
        let copies = is_tfrecord && schema.fields == [Field::scalar("record", DType::Bytes)];
        let masks = if copies { &[][..] } else { &settings.masks };
        for name in settings.raw.iter().chain(masks) {
            schema.field(name)?;
        }
        let store = |field: &Field| {
            let is_pixels = field.dtype == DType::U8 && field.shape != Shape::SCALAR;
            let raw = field.dtype.size().is_some() && settings.raw.contains(&field.name);
            StoredField { field: field.clone(), raw: raw || is_pixels, missing: false }
        };
        let fields: Vec<_> =
            if copies { Vec::new() } else { schema.fields.iter().map(store).collect() };
        let mut added = fields.iter().filter_map(StoredField::shape_feature);
        if let Some(name) = added.find(|name| schema.field(name).is_ok()) {
            return Err(Error::pipeline(format!(
                "pack needs the name {name:?} for dimensions; rename that field in a pipeline file"
            )));
        }
        let flags = || fields.iter().map(|_| AtomicBool::new(false)).collect();
        let (missing, rounded, settings) = (flags(), flags(), settings.clone());
        Ok(Self { fields, missing, rounded, settings, resized: 0.into() })
    }

    /// How each field is stored.
    pub fn fields(&self) -> Vec<StoredField> {
        self.fields.clone()
    }

    /// Notes the fields that records have lacked so far.
    pub fn note_missing(&self, fields: &mut [StoredField]) {
        for (field, was_missing) in fields.iter_mut().zip(&self.missing) {
            field.missing |= was_missing.load(Relaxed);
        }
    }

    /// One record, framed. `locate` names the record in an error.
    pub fn record(
        &self,
        table: &Table,
        row: usize,
        renderer: &mut Renderer,
        locate: &dyn Fn(Error) -> Error,
    ) -> Result<Vec<u8>> {
        let mut resize = |name: &str, values: &mut Values| {
            let (Values::Bytes(list), Some(side)) = (values, self.settings.max_side) else {
                return false;
            };
            let is_mask = self.settings.masks.iter().any(|mask| mask == name);
            let mut changed = false;
            for file in &mut list.value {
                match shrink(renderer, file, side.into(), self.settings.quality, is_mask) {
                    Ok(None) => {}
                    Ok(Some(smaller)) => {
                        (*file, changed) = (smaller.into(), true);
                        self.resized.fetch_add(1, Relaxed);
                    }
                    // The bytes are kept, so the loader will report or skip them as it did before.
                    Err(why) => {
                        let error = locate(Error::data(why));
                        tracing::warn!("{error}; {name:?} is packed as it is");
                    }
                }
            }
            changed
        };
        let payload: Bytes = match table.get("record").map(|column| Cell::of(column, row)) {
            Some(Cell::Strings(views, _)) if self.fields.is_empty() => {
                let record = views.share(row);
                let mut parsed =
                    self.settings.max_side.and_then(|_| Example::decode(record.clone()).ok());
                parsed
                    .iter_mut()
                    .try_for_each(|example| self.check_masks(example))
                    .map_err(locate)?;
                let edited = parsed.and_then(|mut example| {
                    let changed = example.features().map(|(name, values)| resize(name, values));
                    (changed.filter(|&changed| changed).count() > 0)
                        .then(|| example.encode_to_vec())
                });
                edited.map_or(record, Bytes::from)
            }
            _ => {
                let mut features = Vec::with_capacity(self.fields.len());
                for (index, stored) in self.fields.iter().enumerate() {
                    let (name, start) = (&stored.field.name, features.len());
                    let context = |error: Error| error.context(format_args!("field {name:?}"));
                    self.add(index, table, row, &mut features).map_err(|e| locate(context(e)))?;
                    if let (DType::Bytes, Some((_, values))) =
                        (stored.field.dtype, features.get_mut(start))
                    {
                        resize(name, values);
                    }
                }
                example::encode(features).into()
            }
        };
        if payload.len() as u64 > forebay_formats::MAX_RECORD_BYTES {
            return Err(locate(Error::data("as an Example it takes over 1 GiB, the limit")));
        }
        let mut framed = Vec::with_capacity(payload.len() + 16);
        forebay_formats::write::record(&mut framed, &payload).expect("a vector takes any write");
        Ok(framed)
    }

    /// With a mistyped name, the real mask would be shrunk like a photo.
    fn check_masks(&self, example: &mut Example) -> Result<()> {
        let names: Vec<_> = example.features().map(|(name, _)| name).collect();
        match self.settings.masks.iter().find(|mask| !names.contains(&mask.as_str())) {
            Some(mask) => Err(Error::data(format!("--mask {mask:?} is none of {names:?}"))),
            None => Ok(()),
        }
    }

    /// Adds the features of one field.
    fn add(
        &self,
        index: usize,
        table: &Table,
        row: usize,
        features: &mut Vec<(String, Values)>,
    ) -> Result<()> {
        let stored = &self.fields[index];
        let name = stored.field.name.clone();
        // Columns come in the schema's order, and searching for each would be quadratic.
        let column = table.columns.get(index).filter(|(key, _)| **key == *name);
        let column = column.map(|(_, column)| column).or_else(|| table.get(&name));
        let column = column.ok_or_else(|| Error::internal("it was not read"))?;
        if Cell::has_gap(column, row) {
            return Err(Error::data("a list lacks an item; add fill_null in a pipeline file"));
        }
        match Cell::of(column, row) {
            Cell::Missing => self.missing[index].store(true, Relaxed),
            Cell::Strings(views, rows) => {
                let value = rows.map(|row| views.share(row)).collect();
                features.push((name, Values::Bytes(BytesList { value })));
            }
            Cell::Numbers(numbers) => {
                features.push((name, self.numbers(index, &numbers)?));
                features.extend(stored.shape_feature().map(|name| {
                    let value = numbers.shape.iter().map(|&dim| dim as i64).collect();
                    (name, Values::Int64(Int64List { value }))
                }));
            }
        }
        Ok(())
    }

    fn numbers(&self, index: usize, numbers: &Numbers) -> Result<Values> {
        let StoredField { field, raw, .. } = &self.fields[index];
        if *raw {
            return Ok(Values::Bytes(BytesList { value: vec![numbers.bytes.to_vec().into()] }));
        }
        if numbers.dtype.is_float() {
            let floats = || numbers.iter().map(Number::float);
            let rounds = |wide: f64| f64::from(wide as f32) != wide && !wide.is_nan();
            let seen = &self.rounded[index];
            if !seen.load(Relaxed) && floats().any(rounds) && !seen.swap(true, Relaxed) {
                let name = &field.name;
                tracing::warn!("{name:?} is rounded to float32; --raw {name:?} keeps it exact");
            }
            return Ok(Values::Float(FloatList { value: floats().map(|x| x as f32).collect() }));
        }
        let narrow = |number| match number {
            Number::Int(whole) if whole <= i64::MAX.into() => Ok(whole as i64),
            _ => Err(Error::data(format!("{number} does not fit int64; name the field in --raw"))),
        };
        Ok(Values::Int64(Int64List { value: numbers.iter().map(narrow).collect::<Result<_>>()? }))
    }
}
