//! A table in the trainer's memory, as a data set.

use forebay_columns::{Column, Table, Values};
use forebay_plan::{Field, File, Manifest, Schema, Shape, Shard, Summary};

/// The fingerprint samples the data: hashing gigabytes would delay the first batch.
const SAMPLED_ROWS: usize = 1024;
const SAMPLED_BYTES: usize = 256;
/// The constants of the 64-bit FNV-1a hash.
const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

pub(crate) fn schema(table: &Table) -> Schema {
    let field = |(name, column): &(std::sync::Arc<str>, Column)| {
        let shape = match &column.values {
            Values::Dense(dense) => Shape::fixed(&dense.shape[1..]),
            Values::Arrays(arrays) => arrays.common_shape().map_or(Shape::Unknown, Shape::fixed),
            Values::Strings(_) => Shape::SCALAR,
            Values::Ragged(ragged) => match &ragged.items.values {
                Values::Dense(items) => Shape::Ragged(items.shape[1..].to_vec()),
                _ => Shape::Ragged(Vec::new()),
            },
        };
        Field::new(&**name, column.dtype(), shape)
    };
    Schema::new(table.columns.iter().map(field).collect())
}

/// The shard's name and size go into saved states, so how they are worked out can never change.
pub(crate) fn manifest(table: &Table) -> Manifest {
    let mut hash = FNV_OFFSET;
    let mut bytes = 0;
    for (_, column) in &table.columns {
        let values = match &column.values {
            Values::Ragged(ragged) => &ragged.items,
            _ => column,
        };
        let rows = values.rows();
        let step = rows.div_ceil(SAMPLED_ROWS).max(1);
        for row in (0..rows).step_by(step) {
            let value = match &values.values {
                Values::Strings(strings) => strings.views.get(row),
                _ => values.array(row).map_or(&[][..], |(value, _)| value),
            };
            // The size is an estimate: each sampled row stands for the rows up to the next.
            bytes += (value.len() * step.min(rows - row)) as u64;
            for &byte in value.iter().step_by(value.len().div_ceil(SAMPLED_BYTES).max(1)) {
                hash = (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME);
            }
        }
    }
    let file =
        File { url: format!("from_arrays({hash:016x})"), size: bytes, version: String::new() };
    let summary = Summary { records: table.rows as u64, bytes, ..Summary::default() };
    Manifest {
        shards: vec![Shard { file: file.into(), summary }],
        schema: schema(table),
        resident: true,
        ..Manifest::default()
    }
}
