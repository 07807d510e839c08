//! Epochs of batches, and the place among them.

use std::{
    future::poll_fn,
    ops::Range,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use forebay_columns::Table;
use forebay_engine::BatchOutput;
use forebay_plan::{
    Cursor, Error, ErrorKind, Layout, Plan, Result, Schedule, Span, State, Unordered,
};
use forebay_transforms::Cost;
use futures::{Stream, task::AtomicWaker};

use crate::{
    LoaderOptions, Pipeline, Stats, Steps,
    embedded::Embedded,
    feed::{Feed, Opened},
    pace::{Pace, Tally},
    remote::Remote,
    runtime::Runtime,
    stats::Evidence,
    waiting::Wait,
};

/// A batch: a column for each field. Its columns are dense, strings or ragged.
pub type Batch = Table;

/// One rank's reader of a pipeline. It has threads of its own, so it works under any executor.
/// Dropping it ends them.
pub struct Loader {
    feed: Box<dyn Feed>,
    waker: Arc<AtomicWaker>,
    opened: Opened,
    schedule: Schedule,
    options: LoaderOptions,
    wait: Option<Wait>,
    /// Whether the place was chosen, as by a loaded state, and so holds for the next iteration.
    placed: bool,
    restarts: u32,
    errors: Vec<Error>,
    batches: u64,
    started: Option<Instant>,
    warned_empty: bool,
    plan: Plan,
    pace: Pace,
    cost: Cost,
    last_making: Option<Range<Instant>>,
    // Last, so that the feed stops before the threads that it uses.
    _runtime: Runtime,
}

impl Loader {
    /// Checks the pipeline and opens its data. No batch is made until one is asked for.
    pub async fn open(pipeline: &Pipeline, options: LoaderOptions) -> Result<Self> {
        let plan = pipeline.absolute_plan()?;
        let (layout, sequence) = (options.layout()?, plan.sequence());
        if layout.world_size > 1 && sequence.batching().is_none() {
            return Err(Error::pipeline(
                "ranks take equal steps only in batches; add batch to the pipeline",
            ));
        }
        let (runtime, waker) = (Runtime::new()?, Arc::new(AtomicWaker::new()));
        let steps =
            Steps::new(Schedule::new(sequence, 0, layout), options.deterministic, options.prefetch);
        let (io, wake) = (&runtime.handle, Arc::clone(&waker));
        let feed: Box<dyn Feed> = match &options.service {
            Some(address) if pipeline.arrays.is_none() => {
                Box::new(Remote::start(address, &plan, &options, steps, io, wake)?)
            }
            service => {
                if let Some(address) = service {
                    tracing::warn!(
                        "from_arrays runs in this process, so the service at {address} is not used"
                    );
                }
                Box::new(Embedded::start(pipeline, plan.clone(), options.clone(), steps, io, wake))
            }
        };
        let mut wait = Wait::new(options.timeout);
        let opened = poll_fn(|context| {
            waker.register(context.waker());
            feed.opened()
                .map(Ok)
                .or_else(|| wait.check(&*feed).err().map(Err))
                .map_or(Poll::Pending, Poll::Ready)
        });
        let opened = opened.await?;
        opened.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let schedule = Schedule::new(sequence, opened.identity.records, layout);
        if schedule.len() == Some(0) {
            tracing::warn!(
                "an epoch of this pipeline has no batches; its data has {} records",
                opened.identity.records
            );
        }
        Ok(Self {
            feed,
            waker,
            opened,
            schedule,
            options,
            wait: None,
            placed: true,
            restarts: 0,
            errors: Vec::new(),
            batches: 0,
            started: None,
            warned_empty: false,
            plan,
            pace: Pace::default(),
            cost: Cost::default(),
            last_making: None,
            _runtime: runtime,
        })
    }

    /// The batches of one epoch.
    ///
    /// That is the next epoch if the last batch of one was handed out, the rest of an epoch after
    /// [`Loader::load_state`] or an [`ErrorKind::Unavailable`] error, and otherwise the current
    /// epoch from its start.
    pub fn epoch(&mut self) -> Epoch<'_> {
        self.begin();
        Epoch(Some(self))
    }

    /// The batches per rank in a whole epoch, or `None` if it has no end.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> Option<u64> {
        self.schedule.len()
    }

    /// The batches left in this epoch, or `None` if it has no end.
    pub fn remaining(&self) -> Option<u64> {
        let (cursor, received) = self.place();
        Some(self.schedule.remaining(cursor.position)? - received.len() as u64)
    }

    /// The number of the epoch being read, from 0.
    pub fn current_epoch(&self) -> u64 {
        self.place().0.epoch
    }

    /// Picks the epoch to read next. It keeps a position just loaded for that same epoch.
    pub fn set_epoch(&mut self, epoch: u64) {
        if !(self.placed && self.current_epoch() == epoch) {
            self.seek(Cursor::start_of(epoch), &[]);
        }
    }

    /// The place after the batches received so far.
    pub fn state(&self) -> State {
        let (cursor, received) = self.place();
        let unordered = !self.options.deterministic || !received.is_empty();
        State::new(
            self.opened.identity.clone(),
            cursor,
            unordered.then(|| Unordered::new(&self.schedule, received)),
        )
    }

    /// Moves to a saved place, which may come from another rank count or batch size.
    pub fn load_state(&mut self, state: &State) -> Result<()> {
        let (cursor, received) = state.resume(&self.opened.identity, &self.schedule)?;
        self.seek(cursor, received);
        Ok(())
    }

    /// This reader's rank, and the number of ranks.
    pub fn rank(&self) -> (u64, u64) {
        let Layout { rank, world_size } = self.schedule.layout();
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
        &self.errors
    }

    /// Counts and timings since the loader opened, and what limits it.
    pub fn stats(&self) -> Stats {
        self.stats_over(self.pace.tally())
    }

    /// How much of each step is spent waiting, what limits the rate, and what to do about it.
    pub fn report(&self) -> String {
        self.stats().to_string()
    }

    /// When the latest batch was in the making, for a timeline.
    #[doc(hidden)]
    pub fn last_making(&self) -> Option<Range<Instant>> {
        self.last_making.clone()
    }

    /// What [`Loader::epoch`] does, for a binding that cannot hold a borrow.
    #[doc(hidden)]
    pub fn begin(&mut self) {
        let ((cursor, received), done) = (self.place(), self.steps(|steps| steps.is_epoch_done()));
        if self.placed {
            self.seek(cursor, &received);
        } else if done {
            self.restarts = 0;
            self.seek(Cursor::start_of(cursor.epoch.wrapping_add(1)), &[]);
        } else {
            self.restarts += 1;
            if self.restarts == 2 {
                tracing::warn!(
                    "epoch {} is being read from its start again, because the loop over it was left \
                     early, so the same batches repeat; call set_epoch, or keep one iterator",
                    cursor.epoch
                );
            }
            self.seek(Cursor::start_of(cursor.epoch), &[]);
        }
        if self.place() == (Cursor::start_of(self.current_epoch()), Vec::new()) {
            self.errors.clear();
        }
    }

    /// The next item of the epoch that was begun. After `None` or an error, begin again.
    #[doc(hidden)]
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Batch>>> {
        let now = Instant::now();
        self.started.get_or_insert(now);
        self.pace.handle_ask(now);
        self.waker.register(context.waker());
        let before = self.opened.error_limit.map(|_| self.place());
        let taken =
            self.steps(|steps| if steps.is_epoch_done() { None } else { Some(steps.take(now)) });
        let result = match taken {
            None => {
                self.restarts = 0;
                self.seek(Cursor::start_of(self.current_epoch().wrapping_add(1)), &[]);
                return Poll::Ready(None);
            }
            Some(Some(result)) => result.and_then(|(span, made)| {
                // A batch that passes the limit of skip_errors is not handed out, so it does not count.
                let undo = |loader: &mut Self| {
                    before.iter().for_each(|(cursor, received)| loader.seek(*cursor, received))
                };
                self.receive(now, span, made).inspect_err(|_| undo(self))
            }),
            Some(None) => {
                let timeout = self.options.timeout;
                match self.wait.get_or_insert_with(|| Wait::new(timeout)).check(&*self.feed) {
                    Ok(()) => return Poll::Pending,
                    Err(error) => Err(error),
                }
            }
        };
        // A training step must not be woken for news that it will not look at.
        self.waker.take();
        self.wait = None;
        self.placed = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable);
        Poll::Ready(Some(result))
    }

    fn receive(&mut self, now: Instant, span: Span, made: BatchOutput) -> Result<Batch> {
        if span.is_empty() && !std::mem::replace(&mut self.warned_empty, true) {
            tracing::warn!(
                "this rank's batch is empty, because fewer records are left than there are ranks; \
                 give batch a mask or drop_remainder"
            );
        }
        let limit = self.opened.error_limit.unwrap_or(0);
        for error in made.skipped {
            // A repeat meets the same bad record again, which is no new loss.
            if !self
                .errors
                .iter()
                .any(|known| (known.record(), known.path()) == (error.record(), error.path()))
            {
                if self.errors.len() as u64 >= limit {
                    return Err(forebay_compile::too_many_skipped(&error, limit));
                }
                tracing::warn!("skipped {error}");
                self.errors.push(error);
            }
        }
        self.batches += 1;
        self.cost.add(&made.cost);
        self.last_making = Some(made.making);
        if let Some(tally) = self.pace.handle_batch(now) {
            let stats = self.stats_over(tally);
            tracing::warn!(
                "the trainer has waited for input for {:.0}% of the last {} s, and the limit is \
                 {}: {}; the loader's report() has more",
                100.0 * stats.wait_share,
                tally.total().as_secs(),
                stats.cause().unwrap_or_default(),
                stats.remedy.unwrap_or_default()
            );
        }
        Ok(made.table)
    }

    fn stats_over(&self, tally: Tally) -> Stats {
        let (batches, now) = (self.batches, Instant::now());
        let elapsed = self.started.map_or(Duration::ZERO, |started| now - started);
        let ((records, waited), buffered, prefetch) =
            self.steps(|steps| (steps.totals(now), steps.buffered(), steps.depth()));
        let counts =
            Stats { batches, records, waited, elapsed, buffered, prefetch, ..Stats::default() };
        let (plan, cost, supply) = (&self.plan, &self.cost, self.feed.supply());
        Evidence { plan, tally, cost, supply, ranks: self.rank().1 }.judge(counts)
    }

    fn seek(&mut self, cursor: Cursor, received: &[u64]) {
        self.steps(|steps| steps.seek(cursor, received));
        (self.placed, self.wait) = (true, None);
        self.pace.handle_pause();
    }

    fn place(&self) -> (Cursor, Vec<u64>) {
        self.steps(|steps| (steps.cursor(), steps.received()))
    }

    fn steps<T>(&self, change: impl FnOnce(&mut Steps<BatchOutput>) -> T) -> T {
        let (mut change, mut result) = (Some(change), None);
        self.feed.update(&mut |steps| result = change.take().map(|change| change(steps)));
        result.expect("a feed calls the change once")
    }
}

/// The batches of one epoch. It ends after an error.
#[must_use = "streams do nothing unless polled"]
pub struct Epoch<'a>(Option<&'a mut Loader>);

impl Epoch<'_> {
    /// The next batch, or `None` at the end of the epoch. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Batch>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// The place after the batches received so far, or `None` once the stream has ended.
    pub fn state(&self) -> Option<State> {
        self.0.as_deref().map(Loader::state)
    }
}

impl Stream for Epoch<'_> {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = self.0.as_mut().map_or(Poll::Ready(None), |loader| loader.poll_next(context));
        if matches!(next, Poll::Ready(None | Some(Err(_)))) {
            self.0 = None;
        }
        next
    }
}
