//! A data set's first records, with Examples parsed.

use std::sync::{Arc, atomic::AtomicUsize};

use forebay_columns::cell::Cell;
use forebay_columns::{Column, Table, Values};
use forebay_formats::ledger::Ledger;
use forebay_formats::{Dataset, IndexStore};
use forebay_image::{DecodeOptions, Size, probe};
use forebay_plan::{
    Block, Error, Job, Pipeline, Plan, RecordId, Result, Schema, StageCall, human_bytes,
    sources::Format, stages,
};
use forebay_storage::Storage;
use forebay_transforms::{Context, Program};

use crate::{
    source::stage,
    text::{quoted, some_of},
};

const MAX_RECORDS: u64 = 256;
const MAX_BYTES: u64 = 16 << 20;
const SHOWN_CHARACTERS: usize = 60;

pub(super) struct Sample {
    pub table: Table,
    pub schema: Schema,
    /// The stages that made these fields of the source's.
    pub parsing: Vec<StageCall>,
    /// Whether the data set has no records besides these.
    pub is_all: bool,
}

impl Sample {
    pub async fn read(
        job: &Job,
        ledger: Option<&Ledger>,
        storage: &Storage,
        indexes: &IndexStore,
    ) -> Result<Self> {
        let manifest = job.manifest();
        let average = (manifest.bytes() / manifest.records().max(1)).max(1);
        let mut left = (MAX_BYTES / average).clamp(1, MAX_RECORDS);
        let mut blocks = Vec::new();
        for (index, shard) in manifest.shards.iter().enumerate() {
            let taken = shard.summary.records.min(left);
            if taken > 0 {
                blocks.push(Block { shard: index, records: 0..taken });
            }
            left -= taken;
        }
        let rows = Dataset::of_all_fields(job, storage.clone(), Arc::new(indexes.clone()))?
            .read(&blocks)
            .await?;
        let mut valid = Vec::new();
        for (index, (block, rows)) in blocks.iter().zip(&rows).enumerate() {
            if let Some(fault) = rows.faults.first() {
                let error = Error::data(&fault.message).at_record(fault.row as u64);
                tracing::warn!("{}", error.in_file(&manifest.shards[block.shard].file.url));
            }
            valid.extend(rows.valid_rows().map(|row| (index as u32, row as u32)));
        }
        let tables: Vec<_> = rows.iter().map(|rows| &rows.table).collect();
        let table = if valid.is_empty() { Table::new(0) } else { Table::gather(&tables, &valid)? };
        let is_all = table.rows as u64 == manifest.records();
        let raw = Self { table, schema: manifest.schema.clone(), parsing: Vec::new(), is_all };
        if !matches!(job.plan.source().format, Format::TfRecord(_)) || raw.table.rows == 0 {
            return Ok(raw);
        }
        let noted =
            ledger.and_then(|ledger| raw.parsed(job, super::packed::parsing_stages(ledger)?));
        Ok(noted
            .or_else(|| raw.parsed(job, vec![stage(stages::ParseExample::KIND, [])]))
            .unwrap_or(raw))
    }

    /// The records after `stages`, unless they are no Examples.
    fn parsed(&self, job: &Job, stages: Vec<StageCall>) -> Option<Self> {
        let plan = Plan::new(Pipeline { source: job.plan.source().normalized(), stages }).ok()?;
        let features = forebay_transforms::infer_features(&plan, &self.table).ok()?;
        let plan = plan.with_features(features).ok()?;
        let program = Program::compile(&plan, &self.schema).ok()?;
        let records: Vec<_> = (0..self.table.rows as u64).map(RecordId::new).collect();
        let context =
            Context { seed: 0, epoch: 0, records: &records, progress: &AtomicUsize::new(0) };
        let table = program.run(self.table.clone(), &context).ok()?;
        let schema = program.schema().clone();
        Some(Self { table, schema, parsing: plan.pipeline().stages.clone(), is_all: self.is_all })
    }

    /// Each field's name and type.
    pub fn types(&self) -> Vec<(String, String)> {
        let fields = self.schema.fields.iter();
        fields.map(|f| (f.name.clone(), format!("{}{}", f.dtype, f.shape))).collect()
    }
}

/// The first row's value, shortened.
pub(super) fn describe_first(column: &Column) -> String {
    match Cell::of(column, 0) {
        Cell::Missing => "missing".into(),
        Cell::Numbers(numbers) => {
            let values = some_of(numbers.iter().map(|n| n.to_string()), numbers.iter().len());
            if numbers.shape.is_empty() { values } else { format!("[{values}]") }
        }
        Cell::Strings(views, rows) => {
            let values = some_of(rows.clone().map(|row| describe(views.get(row))), rows.len());
            if matches!(column.values, Values::Ragged(_)) { format!("[{values}]") } else { values }
        }
    }
}

fn describe(bytes: &[u8]) -> String {
    let size = human_bytes(bytes.len() as u64);
    if let Ok(Size { height, width }) = probe(bytes, DecodeOptions::default()) {
        return format!("an image of height {height} and width {width}, {size}");
    }
    let (start, is_cut) = match str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')) {
        Some(text) => {
            let end = text.char_indices().nth(SHOWN_CHARACTERS).map_or(text.len(), |(at, _)| at);
            (quoted(&text[..end]), end < text.len())
        }
        None => (format!("b\"{}\"", bytes[..bytes.len().min(12)].escape_ascii()), bytes.len() > 12),
    };
    if is_cut { format!("{start}... ({size})") } else { start }
}
