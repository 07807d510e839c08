//! What `forebay pack` wrote: TFRecord shards of Examples, and a ledger of their fields.

pub mod ledger;
mod restore;

use std::collections::HashMap;

use forebay_columns::{Buffer, RowError};
use forebay_plan::{Error, File, Result, Schema};
use forebay_storage::Cursor;
use prost::Message;

use self::{ledger::Ledger, restore::Restored};
use crate::{
    Rows,
    builder::assemble,
    example::Example,
    format::{Format, Options, Wanted},
    index::Index,
    lister::{Lister, folder_url},
    tfrecord,
};

/// A ledger takes about 100 bytes for each shard.
const MAX_LEDGER_BYTES: u64 = 256 << 20;

struct Packed;

pub(crate) fn new() -> Box<dyn Format> {
    Box::new(Packed)
}

/// What the ledgers say of the shards' records.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Contents {
    pub schema: Schema,
    pub classes: Vec<String>,
}

/// The shards that the ledgers in these folders name.
pub(crate) async fn list(
    lister: Lister<'_>,
    paths: &[String],
) -> Result<(Vec<File>, Option<Contents>)> {
    let (mut shards, mut contents) = (Vec::new(), None);
    for path in paths {
        let folder = folder_url(path)?;
        let refuse = |message: &str| Error::data(message).in_file(&folder);
        let ledger = read_ledger(lister, &folder).await?;
        if !ledger.complete {
            return Err(refuse("packing this is unfinished; run the same `forebay pack` again"));
        }
        let files = lister.list(format!("{folder}/")).await?;
        let mut files: HashMap<_, _> =
            files.into_iter().map(|file| (file.url.clone(), file)).collect();
        for shard in &ledger.shards {
            let file = files.remove(&format!("{folder}/{}", shard.name));
            shards.push(file.filter(|file| file.size == shard.bytes).ok_or_else(|| {
                refuse(&format!(
                    "{:?} was changed or removed since it was packed; copy it again, or pack again",
                    shard.name
                ))
            })?);
        }
        let fields: Vec<_> = ledger.fields.into_iter().map(|stored| stored.field).collect();
        let schema = if fields.is_empty() { tfrecord::schema() } else { Schema::new(fields) };
        let own = Contents { schema, classes: ledger.classes };
        if *contents.get_or_insert_with(|| own.clone()) != own {
            return Err(refuse(
                "this has other fields or classes than the first folder; use concat",
            ));
        }
    }
    Ok((shards, contents))
}

async fn read_ledger(lister: Lister<'_>, folder: &str) -> Result<Ledger> {
    let file = lister.find(format!("{folder}/{}", ledger::NAME)).await?;
    let file = file.filter(|file| file.size <= MAX_LEDGER_BYTES).ok_or_else(|| {
        let message =
            format!("this has no {}; name the folder that `forebay pack` wrote", ledger::NAME);
        Error::pipeline(message).in_file(folder)
    })?;
    let bytes = lister.storage.read(&file, 0..file.size).await?;
    Ledger::decode(&bytes).map_err(|error| error.in_file(&file.url))
}

impl Format for Packed {
    fn wanted(&self) -> fn(&str) -> bool {
        tfrecord::new().wanted()
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        tfrecord::new().scan(cursor, options)
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        if wanted.manifest.schema == tfrecord::schema() {
            return tfrecord::new().decode(wanted, buffers);
        }
        let (records, mut faults) = tfrecord::payloads(wanted, &mut buffers[0])?;
        let mut columns: Vec<_> =
            wanted.fields.iter().map(|own| Restored::new(&own.field, records.len())).collect();
        for row in 0..records.len() {
            let example = Example::decode(records.share(row)).unwrap_or_else(|_| {
                faults.push(RowError::new(row, "the record is not a valid tf.train.Example"));
                Example::default()
            });
            for column in &mut columns {
                if let Err(problem) = column.push(&example) {
                    faults.push(RowError::new(row, problem));
                }
            }
        }
        Ok(assemble(
            records.len(),
            wanted.fields,
            columns.into_iter().map(Restored::finish),
            faults,
        ))
    }
}
