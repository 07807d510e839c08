//! `parse_example`: turns serialized `tf.train.Example` records into fields.

use forebay_columns::{RowError, Table};
use forebay_plan::{Result, stages};

use crate::{
    context::{Context, Live, take_column},
    example::{Feature, Parser, RECORD, parse_list},
    op::{Op, TableOp},
    program::list,
    rows,
    scope::Scope,
};

pub(super) fn plan(stage: stages::ParseExample, scope: &mut Scope) -> Result<Op> {
    let stages::ParseExample { features } = stage;
    scope.bytes(RECORD)?;
    scope.remove(RECORD);
    let Some(features) = features else {
        scope.open = true;
        return Ok(Op::Nothing);
    };
    let mut parsed = Vec::new();
    for (name, spec) in features.0 {
        let feature = Feature::new(&name, spec)
            .map_err(|error| error.context(format_args!("feature {name:?}")))?;
        scope.add(&name, Some(feature.field_type()))?;
        parsed.push(feature);
    }
    Ok(Op::table(ParseExample::new(parsed, 0)))
}

struct ParseExample {
    parser: Parser,
    /// The feature lists of a `SequenceExample`, which `parser` passes over.
    sequences: Vec<Feature>,
    unused: usize,
}

impl ParseExample {
    fn new(features: Vec<Feature>, unused: usize) -> Self {
        let (sequences, others) = features.into_iter().partition(|feature| feature.is_sequence);
        Self { parser: Parser::new(others), sequences, unused }
    }

    fn features(&self) -> impl Iterator<Item = &Feature> {
        self.parser.features().iter().chain(&self.sequences)
    }
}

impl TableOp for ParseExample {
    fn prune(&mut self, live: &mut Live) -> bool {
        let needed: Vec<_> = self.features().filter(|f| live.remove(&*f.name)).cloned().collect();
        if needed.is_empty() {
            return false;
        }
        let unused = self.features().count() - needed.len();
        *self = Self::new(needed, unused);
        live.insert(RECORD.to_owned());
        true
    }

    fn touches(&self, field: &str) -> bool {
        field == RECORD || self.features().any(|feature| *feature.name == *field)
    }

    fn reads_scattered_records(&self) -> bool {
        self.sequences.is_empty() && self.parser.gives_only_numbers()
    }

    fn describe(&self) -> String {
        let names: Vec<_> = self.features().map(|feature| &*feature.name).collect();
        match self.unused {
            0 => list(&names),
            unused => format!("{} ({unused} more never parsed)", list(&names)),
        }
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let records = rows::into_views(take_column(table, RECORD)?, RECORD)?;
        let mut columns = self.parser.parse(&records)?;
        for feature in &self.sequences {
            columns.push(parse_list(feature, &records)?);
        }
        table.columns.retain(|(name, _)| !self.touches(name));
        let names = self.features().map(|feature| feature.name.clone());
        table.columns.extend(names.zip(columns));
        Ok(())
    }
}
