//! Says in words what a reader is waiting for, and what the user can do about it.

use forebay_plan::{Span, human_bytes};
use forebay_proto::v1;

use super::{ReaderCore, is_storage_error, workers::KnownWorker};

impl<B> ReaderCore<B> {
    /// Completes "waiting for ...". `dispatcher` is the dispatcher's address.
    pub fn waiting_for(&self, dispatcher: &str) -> String {
        let cause = self.describe_cause(dispatcher);
        // A small fleet may be gone before a batch has used up its tries.
        let suspect = self.pending.iter().find(|(_, batch)| batch.lost_workers > 1);
        match suspect.and_then(|(&id, batch)| Some((self.steps.pending(id)?, batch))) {
            Some((Span { epoch, start, end }, batch)) => format!(
                "{cause} ({} workers died while they had the batch at positions {start}..{end} of \
                 epoch {epoch}, so one of its records may be killing them)",
                batch.lost_workers
            ),
            None => cause,
        }
    }

    fn describe_cause(&self, dispatcher: &str) -> String {
        if self.finishing.contains(&self.steps.first_id()) {
            return "this process to cast or normalize the next batch".into();
        }
        let first_id = self.steps.first_id();
        if self.local.making.contains(&first_id) && !self.pending.contains_key(&first_id) {
            return "this process's threads to make the next batch".into();
        }
        let next_worker = self.worker_of_oldest_batch();
        if let Some(worker) = next_worker
            && worker.is_serving()
        {
            let address = &worker.address;
            if let Some(call) = worker.call.as_ref().filter(|call| !call.waiting_for.is_empty()) {
                return format!("worker {address}, which is waiting for {}", call.waiting_for);
            }
            if worker.is_unpacking() {
                return format!("a large shard to be unpacked for worker {address}");
            }
            return format!("worker {address} to make the next batch; add workers if it is busy");
        }
        if let Some(error) = &self.session.last_error {
            if is_storage_error(error) {
                return format!("storage: {error}");
            }
            return format!("the dispatcher at {dispatcher}: {error}; check that it runs there");
        }
        if let Some(text) = self.describe_missing_workers(dispatcher) {
            return text;
        }
        if !self.session.is_open {
            return describe_opening(self.session.opening_progress, dispatcher);
        }
        let v1::Fleet { workers, unable_workers, .. } = self.session.fleet;
        if workers > 0
            && let Some(worker) = next_worker.or_else(|| self.workers.latest_to_fail())
        {
            return describe_failing_worker(worker);
        }
        if unable_workers > 0 {
            return format!(
                "a worker that may run this pipeline's Python: none of the {unable_workers} does; \
                 name its module in their --allow-python"
            );
        }
        describe_empty_fleet(dispatcher)
    }

    /// What the dispatcher's notice explains, if no worker can serve the job.
    fn describe_missing_workers(&self, dispatcher: &str) -> Option<String> {
        let session = &self.session;
        let (able, unable) = match session.is_open {
            true => (session.fleet.workers, session.fleet.unable_workers),
            false => (session.opening_progress.workers, session.opening_progress.unable_workers),
        };
        match session.notice.mismatches.first() {
            _ if able > 0 => None,
            Some(mismatch) => Some(format!("a worker that has this job's code: {mismatch}")),
            None => (session.notice.starts_workers && unable == 0).then(|| {
                format!("the workers of `forebay serve` at {dispatcher}, which are starting")
            }),
        }
    }

    fn worker_of_oldest_batch(&self) -> Option<&KnownWorker> {
        let (_, oldest) = self.pending.first_key_value()?;
        self.workers.get(*oldest.workers.first()?)
    }
}

fn describe_opening(progress: v1::Progress, dispatcher: &str) -> String {
    let v1::Progress {
        shards_indexed, shards, workers, unable_workers, bytes_scanned, bytes, ..
    } = progress;
    let v1::Progress { records_measured, records_to_measure, is_counting, .. } = progress;
    if is_counting && workers > 0 {
        "a worker to make the data set".into()
    } else if is_counting && unable_workers > 0 {
        format!(
            "a worker that may make the data set: none of the {unable_workers} does; name its \
             module in their --allow-python, and run the dispatcher's release"
        )
    } else if is_counting {
        describe_empty_fleet(dispatcher)
    } else if shards == 0 && records_to_measure == 0 {
        format!("the dispatcher at {dispatcher} to answer and list the files")
    } else if records_to_measure > 0 && workers > 0 {
        format!("the data to be measured: {records_measured} of {records_to_measure} records")
    } else if records_to_measure > 0 && unable_workers > 0 {
        format!(
            "a worker that can measure the data: none of the {unable_workers} can; name the \
             pipeline's Python modules in their --allow-python, and run the dispatcher's release"
        )
    } else if workers > 0 {
        let mut figures = format!("{shards_indexed} of {shards} shards");
        // A dispatcher of release 0.1.0 counts no bytes.
        if bytes > 0 {
            figures =
                format!("{} of {}, {figures}", human_bytes(bytes_scanned), human_bytes(bytes));
        }
        format!("the first scan of the data: {figures}")
    } else if unable_workers > 0 {
        format!(
            "a worker that can infer the features of parse_example: none of the {unable_workers} \
             can; upgrade them to the dispatcher's release"
        )
    } else {
        describe_empty_fleet(dispatcher)
    }
}

fn describe_failing_worker(worker: &KnownWorker) -> String {
    let address = &worker.address;
    let reason = match &worker.last_error {
        Some(error) if is_storage_error(error) => {
            return format!("storage, which worker {address} cannot read: {error}");
        }
        Some(error) => error.message(),
        None => "it does not answer",
    };
    format!(
        "worker {address}: {reason}; check that this machine can reach it, or set its --advertise"
    )
}

fn describe_empty_fleet(dispatcher: &str) -> String {
    format!(
        "a worker: the dispatcher at {dispatcher} has none; start `forebay worker --dispatcher \
         {dispatcher}`"
    )
}
