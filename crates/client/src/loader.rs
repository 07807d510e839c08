//! Hands a feed's batches to the training loop.
//!
//! The feed's [`Steps`] are where reading has got to. The [`EpochTracker`] is where the loop has
//! got to, which is behind that by the items that were peeked at and are not yet committed.

use std::{
    future::poll_fn,
    ops::Range,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use forebay_columns::Table;
use forebay_engine::BatchOutput;
use forebay_plan::{
    Cursor, Error, Layout, Plan, Result, Resumed, Resumption, Schedule, Span, State, Unordered,
};
use forebay_transforms::{Cost, Lookup};
use futures::{Stream, task::AtomicWaker};

use crate::{
    LoaderOptions, Pipeline, Stats, Steps,
    epochs::{EpochTracker, Outcome, Position, Ticket},
    feed::{Feed, Opened},
    opening::{service_for, start_feed, wait_until_open},
    pace::{Pace, Tally},
    runtime::Runtime,
    skipped::SkippedRecords,
    stats::Evidence,
    waiting::Wait,
};

/// A batch: a column for each field. Its columns are dense, strings or ragged.
pub type Batch = Table;

/// An item that has been read, but that the position does not count yet.
#[doc(hidden)]
pub struct Peeked {
    /// A batch, an error, or `None` at the end of the epoch.
    pub item: Option<Result<Batch>>,
    /// What to pass to [`Loader::commit`] when the training loop receives the item.
    pub ticket: Ticket,
}

/// One rank's reader of a pipeline. It has threads of its own, so it works under any executor.
/// Dropping it ends them.
pub struct Loader {
    feed: Box<dyn Feed>,
    waker: Arc<AtomicWaker>,
    opened: Opened,
    /// Whether the feed has been replaced, and may yet prove to have found other data.
    is_reopening: bool,
    pipeline: Pipeline,
    plan: Plan,
    options: LoaderOptions,
    epochs: EpochTracker,
    wait: Option<Wait>,
    skipped: SkippedRecords,
    /// The error of a batch that passed the limit of `skip_errors`. It is repeated until the next
    /// seek, so that the loop cannot read on past the missing batch.
    skip_limit_error: Option<Error>,
    has_warned_of_empty_batch: bool,
    /// The warnings that have come with batches.
    shown_warnings: Vec<String>,
    batches: u64,
    /// The records received of each input of a `mix` or a `concat`.
    input_records: Vec<u64>,
    first_asked: Option<Instant>,
    pace: Pace,
    cost: Cost,
    last_making: Option<Range<Instant>>,
    last_span: Span,
    // Last, so that the feed stops before the threads that it uses.
    _runtime: Runtime,
}

impl Loader {
    /// Checks the pipeline and opens its data. No batch is made until one is asked for.
    pub async fn open(pipeline: &Pipeline, options: LoaderOptions) -> Result<Self> {
        let mut plan = pipeline.absolute_plan()?;
        if let Some(resumed) = options.resumed.clone() {
            plan = plan.with_resumed(resumed)?;
        }
        let layout = options.layout()?;
        if layout.world_size > 1 && plan.sequence().batching().is_none() {
            return Err(Error::pipeline(
                "ranks take equal steps only in batches; add batch to the pipeline",
            ));
        }
        let pipeline = &match service_for(pipeline, &options) {
            Some(_) if options.local_threads == 0 => pipeline.with_code_digests(&plan)?,
            Some(_) => {
                pipeline.with_code_digests(&plan)?.forked(&plan, &options.for_local_threads())?
            }
            None => pipeline.forked(&plan, &options)?,
        };
        let runtime = Runtime::for_cpus(options.cpus())?;
        let waker = Arc::new(AtomicWaker::new());
        let unknown = Schedule::new(plan.sequence(), 0, layout);
        let feed =
            start_feed(pipeline, &plan, &options, unknown, &runtime.handle, Arc::clone(&waker))?;
        let opened = wait_until_open(&*feed, &waker, options.timeout).await?;
        for warning in &opened.warnings {
            tracing::warn!("{warning}");
        }
        let records = opened.identity.records;
        let schedule = Schedule::new(plan.sequence(), records, layout);
        if schedule.len() == Some(0) {
            tracing::warn!(
                "an epoch of this pipeline has no batches; its data has {records} records"
            );
        }
        Ok(Self {
            feed,
            waker,
            skipped: SkippedRecords::new(plan.error_limit().unwrap_or(0)),
            opened,
            is_reopening: false,
            pipeline: pipeline.clone(),
            input_records: vec![0; plan.inputs().len()],
            plan,
            options,
            epochs: EpochTracker::new(schedule),
            wait: None,
            skip_limit_error: None,
            has_warned_of_empty_batch: false,
            shown_warnings: Vec::new(),
            batches: 0,
            first_asked: None,
            pace: Pace::default(),
            cost: Cost::default(),
            last_making: None,
            last_span: Span::default(),
            _runtime: runtime,
        })
    }

    /// The batches of one epoch.
    ///
    /// That is the next epoch if the last batch of one was handed out, the rest of an epoch after
    /// [`Loader::load_state`] or an [`Unavailable`](forebay_plan::ErrorKind::Unavailable) error,
    /// and otherwise the current epoch from its start.
    pub fn epoch(&mut self) -> Epoch<'_> {
        self.begin();
        Epoch(Some(self))
    }

    /// The batches per rank in a whole epoch, or `None` if it has no end.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> Option<u64> {
        self.epochs.schedule().len()
    }

    /// The batches left in this epoch, or `None` if it has no end.
    pub fn remaining(&self) -> Option<u64> {
        self.epochs.remaining()
    }

    /// The number of the epoch being read, from 0.
    pub fn current_epoch(&self) -> u64 {
        self.epochs.epoch()
    }

    /// Picks the epoch to read next. It keeps a position just loaded for that same epoch.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.epochs.set_epoch(epoch);
        self.seek_to_position();
    }

    /// The position after the batches received so far.
    pub fn state(&self) -> State {
        let Position { cursor, received } = self.epochs.position().clone();
        let is_unordered = !self.options.deterministic || !received.is_empty();
        let unordered = is_unordered.then(|| Unordered::new(self.epochs.schedule(), received));
        State::of_plan(&self.plan, &self.opened.identity, cursor, unordered)
    }

    /// Moves to a saved position, which may come from another rank count or batch size, and for a
    /// `mix` from other weights or inputs.
    pub fn load_state(&mut self, state: &State) -> Result<()> {
        let Resumption { cursor, received, resumed, changes } =
            state.resume_plan(&self.plan, &self.opened.identity, self.epochs.schedule())?;
        if let Some(resumed) = resumed {
            self.carry_over(resumed)?;
        }
        if !changes.is_empty() {
            tracing::warn!(
                "the mixture has changed, and each input goes on where it stopped: {}",
                changes.join("; ")
            );
        }
        let position = self.seek(cursor, &received);
        self.epochs.load(position);
        Ok(())
    }

    /// This reader's rank, and the number of ranks.
    pub fn rank(&self) -> (u64, u64) {
        let Layout { rank, world_size } = self.epochs.schedule().layout();
        (rank, world_size)
    }

    /// A name for the data, which stays the same when the data is moved.
    pub fn fingerprint(&self) -> &str {
        &self.opened.identity.fingerprint
    }

    /// An image folder's labels, by number.
    pub fn classes(&self) -> &[String] {
        &self.opened.classes
    }

    /// The records that `skip_errors` has left out of the latest epoch.
    pub fn errors(&self) -> &[Error] {
        self.skipped.errors()
    }

    /// Counts and timings since the loader opened, and what limits it.
    pub fn stats(&self) -> Stats {
        self.stats_over(self.pace.tally())
    }

    /// How much of each step is spent waiting, what limits the rate, and what to do about it.
    pub fn report(&self) -> String {
        self.stats().to_string()
    }
}

/// For bindings and tools, which cannot hold the borrow of an [`Epoch`]. The rules are those of
/// the module `epochs`.
#[doc(hidden)]
impl Loader {
    /// Starts an iteration as [`Loader::epoch`] does, and returns its number.
    pub fn begin(&mut self) -> u64 {
        let iteration = self.epochs.begin();
        self.prepare_iteration();
        iteration
    }

    /// As [`Loader::begin`], but the batch that Keras builds a model from is read again.
    pub fn begin_for_keras(&mut self) -> u64 {
        let iteration = self.epochs.begin_for_keras();
        self.prepare_iteration();
        iteration
    }

    /// Has the next iteration go on from this position of the first epoch.
    pub fn skip_to(&mut self, position: u64) {
        let position = self.seek(Cursor { epoch: 0, position }, &[]);
        self.epochs.load(position);
    }

    /// How a mixture differs from one that began by itself, if it went on from another's state.
    pub fn resumed(&self) -> Option<&Resumed> {
        self.plan.mix().map(|mix| &mix.resumed).filter(|own| **own != Resumed::default())
    }

    /// A service's name for the pipeline, the seed and this very version of the data.
    pub fn job_id(&self) -> Option<&str> {
        self.opened.job_id.as_deref()
    }

    /// The records that the pipeline's last ordering stages get.
    pub fn records(&self) -> u64 {
        self.opened.identity.records
    }

    /// Whether nothing has ended this iteration, such as a later one or `set_epoch`.
    pub fn is_current(&self, iteration: u64) -> bool {
        self.epochs.is_current(iteration)
    }

    /// As [`Loader::set_epoch`], but an iteration that has not asked for a batch goes on.
    pub fn announce_epoch(&mut self, epoch: u64) {
        if self.epochs.announce_epoch(epoch) {
            self.seek_to_position();
        }
    }

    /// Peeks at the next item and commits it. After `None` or an error, begin again.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Batch>>> {
        let Peeked { item, ticket } = ready!(self.poll_peek(context));
        self.commit(ticket);
        Poll::Ready(item)
    }

    /// Reads the item after those already peeked at, without moving the position. Past the end of
    /// an epoch, it reads on into the next.
    pub fn poll_peek(&mut self, context: &mut Context<'_>) -> Poll<Peeked> {
        let now = Instant::now();
        self.first_asked.get_or_insert(now);
        self.pace.handle_ask(now);
        self.epochs.handle_ask();
        self.waker.register(context.waker());
        let taken = match (self.skip_limit_error.clone(), self.is_feed_open()) {
            (Some(error), _) | (_, Err(error)) => Taken::Error(error),
            (None, Ok(false)) => Taken::NotReady,
            (None, Ok(true)) => self.with_steps(|steps| take(steps, now)),
        };
        let peeked = match taken {
            Taken::Batch { span, output, after } => match self.account_for(now, span, output) {
                Ok(batch) => self.peeked(Some(Ok(batch)), Outcome::Batch { after }),
                Err(error) => {
                    self.skip_limit_error = Some(error.clone());
                    self.peeked_error(error)
                }
            },
            Taken::Error(error) => self.peeked_error(error),
            Taken::EndOfEpoch => {
                self.pace.handle_pause();
                self.peeked(None, Outcome::EndOfEpoch)
            }
            Taken::NotReady => {
                let wait = self.wait.get_or_insert_with(|| Wait::new(self.options.timeout));
                match wait.check(&*self.feed) {
                    Ok(()) => return Poll::Pending,
                    Err(error) => self.peeked_error(error),
                }
            }
        };
        // The trainer is about to work, and batches that arrive meanwhile should not wake it.
        self.waker.take();
        self.wait = None;
        Poll::Ready(peeked)
    }

    /// Counts a peeked item as received by the training loop.
    pub fn commit(&mut self, ticket: Ticket) {
        self.epochs.commit(ticket);
    }

    /// What is left to do to each batch, after [`LoaderOptions::finish_on_device`].
    pub fn lookups(&self) -> &[Lookup] {
        &self.opened.lookups
    }

    /// The positions of the latest batch that was peeked at.
    pub fn last_span(&self) -> Span {
        self.last_span
    }

    /// From when to when the latest batch was made, for a timeline.
    pub fn last_making(&self) -> Option<Range<Instant>> {
        self.last_making.clone()
    }
}

impl Loader {
    /// Where each input of a mixture stands is part of its job, so other cursors need another feed.
    fn carry_over(&mut self, resumed: Resumed) -> Result<()> {
        if self.plan.mix().is_none_or(|mix| mix.resumed == resumed) {
            return Ok(());
        }
        let (plan, runtime) =
            (self.plan.with_resumed(resumed)?, Runtime::for_cpus(self.options.cpus())?);
        let (schedule, waker) = (self.epochs.schedule().clone(), Arc::clone(&self.waker));
        let listing = self.opened.identity.listing.clone();
        let options = self.options.clone().marked_files(listing);
        self.feed = start_feed(&self.pipeline, &plan, &options, schedule, &runtime.handle, waker)?;
        (self.plan, self._runtime, self.is_reopening) = (plan, runtime, true);
        Ok(())
    }

    fn is_feed_open(&mut self) -> Result<bool> {
        if self.is_reopening {
            let Some(opened) = self.feed.opened() else { return Ok(false) };
            if opened.identity != self.opened.identity {
                return Err(Error::data(
                    "the files have changed since this loader opened them; make a new loader",
                ));
            }
            self.is_reopening = false;
        }
        Ok(true)
    }

    fn prepare_iteration(&mut self) {
        self.seek_to_position();
        if self.epochs.position().is_epoch_start() {
            self.skipped.clear();
        }
    }

    fn peeked(&self, item: Option<Result<Batch>>, outcome: Outcome) -> Peeked {
        Peeked { item, ticket: self.epochs.ticket(outcome) }
    }

    fn peeked_error(&self, error: Error) -> Peeked {
        let outcome = Outcome::Error(error.kind());
        self.peeked(Some(Err(error)), outcome)
    }

    /// Adds a batch to the errors and the statistics. It fails if too many records were skipped.
    fn account_for(&mut self, now: Instant, span: Span, output: BatchOutput) -> Result<Batch> {
        if span.is_empty() && !self.has_warned_of_empty_batch {
            self.has_warned_of_empty_batch = true;
            tracing::warn!(
                "this rank's batch is empty, because fewer records are left than there are ranks; \
                 give batch a mask or drop_remainder"
            );
        }
        for warning in output.warnings {
            if !self.shown_warnings.contains(&warning) {
                tracing::warn!("{warning}");
                self.shown_warnings.push(warning);
            }
        }
        self.skipped.add(output.skipped)?;
        self.batches += 1;
        for (place, records) in output.input_records {
            if let Some(total) = self.input_records.get_mut(place as usize) {
                *total += records;
            }
        }
        self.cost.add(&output.cost);
        self.last_making = Some(output.making);
        self.last_span = span;
        if let Some(starved) = self.pace.handle_batch(now) {
            tracing::warn!("{}", self.stats_over(starved).starvation_warning(starved.total()));
        }
        Ok(output.table)
    }

    fn stats_over(&self, tally: Tally) -> Stats {
        let now = Instant::now();
        let elapsed = self.first_asked.map_or(Duration::ZERO, |asked| now - asked);
        let all = self.input_records.iter().sum::<u64>().max(1) as f64;
        let inputs = self.plan.inputs().iter().zip(&self.input_records);
        let shares =
            inputs.map(|(input, &records)| (input.name.clone(), records as f64 / all)).collect();
        let counts = self.with_steps(|steps| {
            let (records, waited) = steps.totals(now);
            Stats {
                batches: self.batches,
                records,
                shares,
                waited,
                elapsed,
                buffered: steps.buffered(),
                prefetch: steps.depth(),
                ..Stats::default()
            }
        });
        let evidence = Evidence {
            plan: &self.plan,
            tally,
            cost: &self.cost,
            supply: self.feed.supply(),
            ranks: self.epochs.schedule().layout().world_size,
        };
        evidence.judge(counts)
    }

    fn seek_to_position(&mut self) {
        let Position { cursor, received } = self.epochs.position().clone();
        self.seek(cursor, &received);
    }

    /// Makes the feed read from `cursor` on. Returns that position, less any steps in `received`
    /// that the epoch does not have.
    fn seek(&mut self, cursor: Cursor, received: &[u64]) -> Position {
        self.wait = None;
        self.skip_limit_error = None;
        self.pace.handle_pause();
        self.with_steps(|steps| {
            steps.seek(cursor, received);
            position_of(steps)
        })
    }

    /// Calls `change` under the feed's lock.
    fn with_steps<T>(&self, change: impl FnOnce(&mut Steps<BatchOutput>) -> T) -> T {
        let mut change = Some(change);
        let mut result = None;
        self.feed.update(&mut |steps| {
            if let Some(change) = change.take() {
                result = Some(change(steps));
            }
        });
        result.expect("a feed calls the change")
    }
}

/// What the feed had when it was asked for the next batch.
#[allow(clippy::large_enum_variant, reason = "it is unpacked at once, and a box costs each batch")]
enum Taken {
    Batch { span: Span, output: BatchOutput, after: Position },
    Error(Error),
    EndOfEpoch,
    NotReady,
}

fn take(steps: &mut Steps<BatchOutput>, now: Instant) -> Taken {
    if steps.is_epoch_done() {
        steps.seek(Cursor::start_of(steps.cursor().epoch.wrapping_add(1)), &[]);
        return Taken::EndOfEpoch;
    }
    match steps.take(now) {
        Some(Ok((span, output))) => Taken::Batch { span, output, after: position_of(steps) },
        Some(Err(error)) => Taken::Error(error),
        None => Taken::NotReady,
    }
}

fn position_of(steps: &Steps<BatchOutput>) -> Position {
    Position { cursor: steps.cursor(), received: steps.received() }
}

/// The batches of one epoch. It ends after an error.
#[must_use = "streams do nothing unless polled"]
pub struct Epoch<'a>(Option<&'a mut Loader>);

impl Epoch<'_> {
    /// The next batch, or `None` at the end of the epoch. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Batch>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// The position after the batches received so far, or `None` once the stream has ended.
    pub fn state(&self) -> Option<State> {
        self.0.as_deref().map(Loader::state)
    }
}

impl Stream for Epoch<'_> {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(loader) = &mut self.0 else { return Poll::Ready(None) };
        let next = loader.poll_next(context);
        if matches!(next, Poll::Ready(None | Some(Err(_)))) {
            self.0 = None;
        }
        next
    }
}
