//! A timeline in Chrome's trace format, which Perfetto opens.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use forebay_client::Loader;
use forebay_plan::Result;
use serde_json::{Value, json};

use crate::source::unwritable;

/// Later batches are left out, which keeps the file to a few megabytes.
const MAX_BATCHES: u64 = 10_000;
const SAMPLE_EVERY: Duration = Duration::from_millis(100);
const TRAINER_TRACK: usize = 1;

pub(super) struct Trace {
    path: PathBuf,
    file: File,
    start: Instant,
    events: Vec<Value>,
    batches: u64,
    /// When each track of batches is free again. Slices on one track may not overlap.
    tracks: Vec<Instant>,
    /// When the stages were last sampled, and their totals then.
    sampled: Instant,
    totals: BTreeMap<String, Duration>,
}

impl Trace {
    /// Makes the file at once, so that a bad path wastes no run.
    pub fn create(path: &Path) -> Result<Self> {
        let (file, start) = (File::create(path).map_err(|e| unwritable(path, e))?, Instant::now());
        let (tracks, totals) = Default::default();
        let (path, events) = (path.to_owned(), vec![track_name(TRAINER_TRACK, "trainer")]);
        Ok(Self { path, file, start, events, batches: 0, tracks, sampled: start, totals })
    }

    /// Adds the batch that `loader` has just given: its making, the wait for it and the step on it.
    pub fn add(&mut self, loader: &Loader, wait: Range<Instant>, stepped: Option<Instant>) {
        if self.batches >= MAX_BATCHES {
            return;
        }
        if let Some(making) = loader.last_making() {
            let free = self.tracks.iter().position(|free| *free <= making.start);
            let index = free.unwrap_or(self.tracks.len());
            let track = TRAINER_TRACK + 1 + index;
            if free.is_none() {
                self.tracks.push(making.end);
                self.events.push(track_name(track, "batches"));
            }
            self.tracks[index] = making.end;
            self.slice("make batch", track, making);
        }
        if let Some(stepped) = stepped {
            self.slice("step", TRAINER_TRACK, wait.end..stepped);
        }
        if wait.end >= self.sampled + SAMPLE_EVERY {
            self.sample(loader, wait.end);
        }
        self.slice("wait", TRAINER_TRACK, wait);
        self.batches += 1;
    }

    pub fn save(mut self) -> Result<()> {
        let text = json!({"displayTimeUnit": "ms", "traceEvents": self.events}).to_string();
        self.file.write_all(text.as_bytes()).map_err(|error| unwritable(&self.path, error))
    }

    fn slice(&mut self, name: &str, track: usize, time: Range<Instant>) {
        let (start, end) = (self.micros(time.start), self.micros(time.end));
        self.events.push(json!({
            "ph": "X", "name": name, "pid": 1, "tid": track, "ts": start, "dur": end - start,
            "args": {"batch": self.batches},
        }));
    }

    fn sample(&mut self, loader: &Loader, now: Instant) {
        let (stats, since) = (loader.stats(), std::mem::replace(&mut self.sampled, now));
        let mut threads = BTreeMap::new();
        for (name, total) in stats.stages.into_iter().chain([("storage".into(), stats.storage)]) {
            let before = self.totals.insert(name.clone(), total).unwrap_or_default();
            threads.insert(name, total.saturating_sub(before).div_duration_f64(now - since));
        }
        let buffered = json!({"buffered": stats.buffered});
        for (name, time, args) in
            [("threads in", since, json!(threads)), ("batches", now, buffered)]
        {
            let time = self.micros(time);
            self.events.push(json!({"ph": "C", "name": name, "pid": 1, "ts": time, "args": args}));
        }
    }

    fn micros(&self, time: Instant) -> u64 {
        (time - self.start).as_micros() as u64
    }
}

fn track_name(track: usize, name: &str) -> Value {
    json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}})
}
