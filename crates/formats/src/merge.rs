//! Making one schema from those of the shards.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use forebay_plan::{DType, Error, Field, Result, Schema, Shape};

use crate::{
    index::Index,
    selection::{Selection, is_member},
};

/// The most fields in a data set.
pub(crate) const MAX_FIELDS: usize = 65_536;
/// The warnings kept for one data set.
const MAX_WARNINGS: usize = 8;

/// How a format's shards may differ.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rules<'a> {
    pub selection: Option<&'a Selection>,
    /// Whether a field may be absent from a shard, as it may be from a record.
    pub sparse: bool,
    /// Whether values are text, so that any of them can be read as a string.
    pub text: bool,
}

/// The field that can hold the values of both, if there is one.
pub(crate) fn widen(a: &Field, b: &Field) -> Option<Field> {
    let is_number = |dtype: DType| dtype.size().is_some() && dtype != DType::Bool;
    let dtype = match (a.dtype, b.dtype) {
        (a, b) if a == b => a,
        (DType::Bytes, DType::Str) | (DType::Str, DType::Bytes) => DType::Bytes,
        (a, b) if !is_number(a) || !is_number(b) => return None,
        (a, b) if a.is_float() || b.is_float() => DType::F64,
        (DType::U64, _) | (_, DType::U64) => DType::U64,
        _ => DType::I64,
    };
    let shape = match (&a.shape, &b.shape) {
        (a, b) if a == b => a.clone(),
        (Shape::Ragged(_), _) | (_, Shape::Ragged(_)) => return None,
        (Shape::Array(a), Shape::Array(b)) if a.len() == b.len() => {
            Shape::Array(a.iter().zip(b).map(|(a, b)| a.filter(|_| a == b)).collect())
        }
        _ => Shape::Unknown,
    };
    Some(Field::new(&a.name, dtype, shape))
}

/// What is known of one field of the merged schema.
struct SeenField {
    /// Its index in the schema.
    index: usize,
    /// Whether any shard has had values for it.
    is_typed: bool,
    /// Whether every shard that has had values for it could give them as JSON text.
    is_nested: bool,
}

/// The schema of the shards seen so far.
#[derive(Default)]
pub(crate) struct Merger<'a> {
    rules: Rules<'a>,
    schema: Schema,
    seen: HashMap<String, SeenField>,
    units: BTreeMap<String, String>,
    /// The fields that a shard may lack, even if the rules are not `sparse`.
    optional: HashSet<String>,
    /// All fields of the first shard that lacks a member which `columns` names.
    lacks_member: Option<Schema>,
    /// The first shard with records.
    first: Option<String>,
    /// The schema of an empty shard, in case all are empty.
    fallback: Schema,
    /// The fields with integers that float64 may round.
    long_integers: BTreeSet<String>,
    /// Each with the first shard that gave it.
    warnings: Vec<(String, String)>,
}

impl<'a> Merger<'a> {
    pub fn new(rules: Rules<'a>) -> Self {
        Self { rules, ..Self::default() }
    }

    pub fn add(&mut self, url: &str, index: Index) -> Result<()> {
        self.try_add(url, index).map_err(|error| error.in_file(url))
    }

    /// The schema so far, once later shards can change only the types in it.
    pub fn settled_names(&self) -> Option<&Schema> {
        let may_grow =
            self.rules.sparse || !self.optional.is_empty() || self.lacks_member.is_some();
        (self.first.is_some() && !may_grow).then_some(&self.schema)
    }

    fn try_add(&mut self, url: &str, index: Index) -> Result<()> {
        let Index {
            summary,
            mut schema,
            untyped,
            units,
            warnings,
            long_integers,
            optional,
            nested,
            ..
        } = index;
        self.long_integers.extend(long_integers);
        for warning in warnings {
            self.warn(url, warning);
        }
        if summary.records == 0 {
            if self.fallback.fields.is_empty() {
                self.fallback = schema;
            }
            return Ok(());
        }
        if !self.rules.sparse {
            self.optional.extend(optional);
            schema = self.select_in_shard(schema)?;
            self.require_same_names(&schema)?;
        }
        self.first.get_or_insert_with(|| url.to_owned());
        for (name, unit) in units.into_iter().filter(|(name, _)| schema.field(name).is_ok()) {
            let known = self.units.entry(name.clone()).or_insert_with(|| unit.clone());
            if *known != unit {
                return Err(Error::data(format!(
                    "field {name:?} counts {unit} here, but {known} in the files before; rewrite \
                     them with one unit, or leave it out with columns="
                )));
            }
        }
        for left in schema.left_out {
            if !self.schema.left_out.iter().any(|known| known.0 == left.0) {
                self.schema.left_out.push(left);
            }
        }
        for field in schema.fields {
            let typed = !untyped.contains(&field.name);
            let is_nested = nested.contains(&field.name);
            self.add_field(url, field, typed, is_nested)?;
        }
        if self.schema.fields.len() > MAX_FIELDS {
            return Err(Error::data(format!("the files have over {MAX_FIELDS} fields in all")));
        }
        Ok(())
    }

    fn add_field(&mut self, url: &str, field: Field, typed: bool, is_nested: bool) -> Result<()> {
        let Some(seen) = self.seen.get_mut(&field.name) else {
            self.seen.insert(
                field.name.clone(),
                SeenField { index: self.schema.fields.len(), is_typed: typed, is_nested },
            );
            self.schema.fields.push(field);
            return Ok(());
        };
        let known = &mut self.schema.fields[seen.index];
        if !seen.is_typed && (typed || field.shape != Shape::SCALAR) {
            *known = field;
            (seen.is_typed, seen.is_nested) = (typed, is_nested);
        } else if !typed || *known == field {
            // This shard adds nothing to what is known.
        } else if let Some(wider) = widen(known, &field) {
            // A scan of text notes long integers itself. In other formats, any int64 may be one.
            let is_long = |field: &Field| matches!(field.dtype, DType::I64 | DType::U64);
            if !self.rules.text && (is_long(known) || is_long(&field)) {
                self.long_integers.insert(field.name);
            }
            *known = wider;
        } else {
            let Field { name, dtype, shape } = field;
            let conflict = format!(
                "field {name:?} holds {dtype}{shape} here, but {}{} in the files before",
                known.dtype, known.shape
            );
            if !(self.rules.text || (seen.is_nested && is_nested)) {
                return Err(Error::data(format!("{conflict}; rewrite them with one type")));
            }
            *known = Field::scalar(name, DType::Str);
            self.warn(url, format!("{conflict}, so it is read as text"));
        }
        Ok(())
    }

    fn require_same_names(&self, schema: &Schema) -> Result<()> {
        let Some(first) = &self.first else { return Ok(()) };
        let differs = |name: &str, how: &str| {
            Err(Error::data(format!(
                "field {name:?} is {how} {first}; choose the fields that all files have with columns="
            )))
        };
        let is_required = |field: &&Field| !self.optional.contains(&field.name);
        let mut required = schema.fields.iter().filter(is_required);
        if let Some(new) = required.find(|field| !self.seen.contains_key(&field.name)) {
            return differs(&new.name, "here, but not in");
        }
        let names: HashSet<_> = schema.fields.iter().map(|field| &field.name).collect();
        let mut required = self.schema.fields.iter().filter(is_required);
        if let Some(gone) = required.find(|field| !names.contains(&field.name)) {
            return differs(&gone.name, "not here, though it is in");
        }
        Ok(())
    }

    /// A member of a struct that `columns` names need only be in some of the shards.
    fn select_in_shard(&mut self, schema: Schema) -> Result<Schema> {
        let Some(selection) = self.rules.selection.filter(|_| !self.rules.text) else {
            return self.select(schema);
        };
        let present = selection.without_members_absent_from(&schema);
        if present.columns.len() < selection.columns.len() {
            self.lacks_member.get_or_insert_with(|| schema.clone());
            if present.columns.is_empty() {
                return Ok(Schema::default());
            }
        }
        present.apply(schema, false)
    }

    fn select(&self, schema: Schema) -> Result<Schema> {
        match self.rules.selection {
            Some(selection) => selection.apply(schema, self.rules.text),
            None => Ok(schema),
        }
    }

    fn warn(&mut self, url: &str, warning: String) {
        if self.warnings.len() < MAX_WARNINGS && self.warnings.iter().all(|old| old.1 != warning) {
            self.warnings.push((url.to_owned(), warning));
        }
    }

    pub fn finish(mut self, warnings: &mut Vec<String>) -> Result<Schema> {
        let mut schema = std::mem::take(&mut self.schema);
        if self.first.is_none() {
            schema = std::mem::take(&mut self.fallback);
        } else if self.rules.sparse || !self.optional.is_empty() {
            // An object that is null throughout one shard is no field of its own.
            let names: Vec<_> = self.seen.keys().collect();
            let hollow = |name: &str| {
                let may_lack = self.rules.sparse || self.optional.contains(name);
                may_lack && !self.seen[name].is_typed && names.iter().any(|n| is_member(n, name))
            };
            schema.fields.retain(|field| !hollow(&field.name));
        }
        if let (Some(unselected), Some(selection)) = (&self.lacks_member, self.rules.selection) {
            let present = selection.without_members_absent_from(&schema);
            if let Some((name, _)) =
                selection.columns.iter().find(|own| !present.columns.contains(own))
            {
                unselected.field(name)?;
            }
            // Members that came late take their places in the order of `columns`.
            schema = self.select(schema)?;
        } else if (self.first.is_none() || self.rules.sparse) && !schema.fields.is_empty() {
            schema = self.select(schema)?;
        }
        if let (Some(first), [], [(name, reason), ..]) =
            (&self.first, &schema.fields[..], &schema.left_out[..])
        {
            return Err(
                Error::data(format!("field {name:?} cannot be read: {reason}")).in_file(first)
            );
        }
        warnings.extend(self.warnings.iter().map(|(url, warning)| format!("{url}: {warning}")));
        let given = |name: &str| self.rules.selection.and_then(|columns| columns.dtype(name));
        let rounded = self.long_integers.iter().filter(|name| {
            given(name).is_none() && schema.field(name).is_ok_and(|field| field.dtype.is_float())
        });
        warnings.extend(rounded.take(MAX_WARNINGS).map(|name| {
            format!(
                "field {name:?} holds floats too, so it is read as float64, which rounds integers \
                 above 2^53; to keep those, give it an integer dtype in columns="
            )
        }));
        Ok(schema)
    }
}
