//! A look at a pipeline, as a single rank would get its first epoch with the default seed.
//!
//! A look always runs in this process, whatever the environment says of ranks and services. Each
//! call has threads of its own, which end with it.

mod reader;
mod session;
mod summary;

use std::time::{Duration, Instant};

use forebay_columns::{Column, Values};
use forebay_plan::{Cursor, Error, ErrorKind, Field, Job, Plan, Result, Schema, Shape, Span};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use self::{
    reader::Reader,
    session::{ONLY_RANK, Scans, Session},
    summary::Summaries,
};
pub use summary::{FieldSummary, Number};

use crate::{Batch, Pipeline};

/// Indexing reuses an opened job for this many times as long as opening took, within these bounds.
/// So a loop spends little of its time on listing, and soon sees new files.
const REUSE_FACTOR: u32 = 10;
const MIN_REUSE: Duration = Duration::from_secs(1);
const MAX_REUSE: Duration = Duration::from_secs(30);

/// A look at what a single rank would get in its first epoch, with the default seed and in this
/// process. An *item* is a batch, or without `batch`, a record as a batch of one row.
///
/// Each call lists the files, and indexes those that have no index.
#[allow(clippy::len_without_is_empty)]
impl Pipeline {
    /// The number of items, or `None` if there is no end. Records that `skip_errors` leaves out
    /// count too, as this reads none.
    pub async fn len(&self) -> Result<Option<u64>> {
        Look::new(self.clone()).len().await
    }

    /// The item at `index`, or `None` if there is none. A negative index counts from the end.
    ///
    /// Without `batch`, a record that `skip_errors` would leave out is an error.
    pub async fn get(&self, index: i64) -> Result<Option<Batch>> {
        Look::new(self.clone()).get(index).await
    }

    /// The first `n` items, or all if there are fewer.
    pub async fn head(&self, n: usize) -> Result<Vec<Batch>> {
        Look::new(self.clone()).head(n).await
    }

    /// The fields of one record. After a `map` they are those of the first record, which is read.
    pub async fn schema(&self) -> Result<Schema> {
        Look::new(self.clone()).schema().await
    }

    /// Statistics of each field, over the records of the whole epoch. Padding and the filler of
    /// short batches are left out, unless `mixup` or a `map` follows `batch`.
    pub async fn describe(&self) -> Result<Vec<FieldSummary>> {
        Look::new(self.clone()).describe().await
    }
}

/// What the methods of those names on [`Pipeline`] do. Between calls it holds only plain data, so it
/// survives a fork.
#[doc(hidden)]
pub struct Look {
    pipeline: Pipeline,
    /// Only ever tried, as a forked child may have inherited the lock held.
    recent: Mutex<Option<RecentJob>>,
}

struct RecentJob {
    /// With absolute paths, as the working folder may change.
    plan: Plan,
    job: Job,
    expires: Instant,
}

#[allow(missing_docs, clippy::len_without_is_empty)]
impl Look {
    pub fn new(pipeline: Pipeline) -> Self {
        Self { pipeline, recent: Mutex::default() }
    }

    pub async fn len(&self) -> Result<Option<u64>> {
        let session = self.open(Scans::Any).await?;
        let len = session.plan.schedule(ONLY_RANK).len();
        if len == Some(0) {
            session.log_warnings();
        }
        Ok(len)
    }

    /// Unlike the other methods, this does not list the files if that was just done.
    pub async fn get(&self, index: i64) -> Result<Option<Batch>> {
        if let Some(job) = self.recent_job()? {
            match item_at(Session::reopen(&self.pipeline, job)?, index).await {
                // Files may have been added or replaced since.
                Ok(None) => {}
                Err(error) if error.kind() != ErrorKind::Unavailable => {}
                found => return found,
            }
        }
        item_at(self.open(Scans::Any).await?, index).await
    }

    pub async fn head(&self, n: usize) -> Result<Vec<Batch>> {
        let session = self.open(Scans::Any).await?;
        session.log_warnings();
        first_items(session, n).await
    }

    pub async fn schema(&self) -> Result<Schema> {
        self.schema_after(Scans::Any).await
    }

    /// As [`Self::schema`], but it fails rather than begin a long scan.
    pub async fn quick_schema(&self) -> Result<Schema> {
        self.schema_after(Scans::OnlyShort).await
    }

    async fn schema_after(&self, scans: Scans) -> Result<Schema> {
        match Session::planned_schema(&self.pipeline, self.pipeline.absolute_plan()?, scans).await?
        {
            Some(schema) => Ok(schema),
            None => schema_of_first_record(self.open(scans).await?).await,
        }
    }

    pub async fn describe(&self) -> Result<Vec<FieldSummary>> {
        let session = self.open(Scans::Any).await?;
        let schedule = session.plan.schedule(ONLY_RANK);
        if schedule.len().is_none() {
            return Err(Error::pipeline(
                "describe reads a whole epoch, and this one has no end; call it before repeat, or \
                 after take",
            ));
        }
        session.log_warnings();
        let mask = session.mask();
        let mut total = Summaries::of_no_records(session.known_schema(), mask.as_deref());
        let reader = Reader::of_all_records(session).await?;
        let mut skipped = reader.skipped_records();
        let summarise = |span| {
            let mask = mask.clone();
            reader.make(span, move |table| Summaries::of(&table, mask.as_deref()))
        };
        // In order, so that rounding is the same every time.
        let spans = stream::iter(reader.spans(schedule));
        let mut parts = spans.map(summarise).buffered(reader.concurrency());
        while let Some(made) = parts.next().await {
            let (part, bad_records) = made?;
            skipped.add(bad_records)?;
            total.merge(part?);
        }
        Ok(total.finish())
    }

    async fn open(&self, scans: Scans) -> Result<Session> {
        let (plan, started) = (self.pipeline.absolute_plan()?, Instant::now());
        let session = Session::open(&self.pipeline, plan.clone(), scans).await?;
        let reuse = (started.elapsed() * REUSE_FACTOR).clamp(MIN_REUSE, MAX_REUSE);
        if let Some(mut recent) = self.recent.try_lock() {
            let job = session.plan.job.clone();
            *recent = Some(RecentJob { plan, job, expires: Instant::now() + reuse });
        }
        Ok(session)
    }

    fn recent_job(&self) -> Result<Option<Job>> {
        let plan = self.pipeline.absolute_plan()?;
        let Some(recent) = self.recent.try_lock() else { return Ok(None) };
        let is_usable = |recent: &&RecentJob| {
            Instant::now() < recent.expires && recent.plan.pipeline() == plan.pipeline()
        };
        Ok(recent.as_ref().filter(is_usable).map(|recent| recent.job.clone()))
    }
}

async fn item_at(session: Session, index: i64) -> Result<Option<Batch>> {
    let schedule = session.plan.schedule(ONLY_RANK);
    let step = match u64::try_from(index) {
        Ok(step) => Some(step),
        Err(_) => schedule.len().and_then(|len| len.checked_add_signed(index)),
    };
    let Some(span) = step.and_then(|step| schedule.nth(step)) else { return Ok(None) };
    let is_batched = session.is_batched();
    let reader = Reader::of_few_records(session, span.len()).await?;
    let (item, mut bad_records) = reader.make(span, |table| table).await?;
    if !is_batched && let Some(error) = bad_records.pop() {
        return Err(error.context(format_args!("skip_errors leaves out item {index}")));
    }
    reader.skipped_records().add(bad_records)?;
    Ok(Some(item))
}

async fn first_items(session: Session, n: usize) -> Result<Vec<Batch>> {
    let (schedule, is_batched) = (session.plan.schedule(ONLY_RANK), session.is_batched());
    let records = schedule.batch_size().saturating_mul(n as u64);
    let reader = Reader::of_few_records(session, records).await?;
    let (mut items, mut skipped) = (Vec::new(), reader.skipped_records());
    let mut cursor = Cursor::default();
    // A further round makes up for the records that were skipped.
    while items.len() < n && schedule.next(cursor).is_some() {
        let next_span = || {
            let (span, after) = schedule.next(cursor)?;
            cursor = after;
            Some(span)
        };
        let spans = stream::iter(std::iter::from_fn(next_span).take(n - items.len()));
        let making = spans.map(|span| reader.make(span, |table| table));
        let mut making = making.buffered(reader.concurrency());
        while let Some(made) = making.next().await {
            let (item, bad_records) = made?;
            skipped.add(bad_records)?;
            if is_batched || item.rows > 0 {
                items.push(item);
            }
        }
    }
    Ok(items)
}

async fn schema_of_first_record(session: Session) -> Result<Schema> {
    let schedule = session.plan.schedule(ONLY_RANK);
    // A function of batches may count on getting a whole one.
    let rows = if session.has_batch_stages() { schedule.batch_size() } else { 1 };
    let reader = Reader::of_few_records(session, rows).await?;
    let mut skipped = reader.skipped_records();
    let mut cursor = Cursor::default();
    while let Some((batch, _)) = schedule.next(cursor) {
        let span = Span { end: batch.end.min(batch.start + rows), ..batch };
        let (sample, bad_records) = reader.make(span, |table| table).await?;
        let has_record = (bad_records.len() as u64) < span.len();
        skipped.add(bad_records)?;
        if has_record {
            let fields = sample.columns.iter().map(|(name, column)| field_of(name, column));
            return Ok(Schema::new(fields.collect()));
        }
        cursor.position = span.end;
    }
    Err(Error::pipeline("only a record can show the fields after map, and there is none"))
}

/// The field that a column of a finished batch shows.
fn field_of(name: &str, column: &Column) -> Field {
    let dims = |column: &Column| match &column.values {
        Values::Dense(dense) => dense.shape[1..].to_vec(),
        _ => Vec::new(),
    };
    let shape = match &column.values {
        Values::Ragged(ragged) => Shape::Ragged(dims(&ragged.items)),
        _ => Shape::fixed(&dims(column)),
    };
    Field::new(name, column.dtype(), shape)
}
