//! Progress on standard error: a bar on a terminal, and an occasional line elsewhere.

use std::{
    io::{IsTerminal, Write, stderr},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::text::{count, grouped};

const WIDTH: usize = 24;
const CLEAR_LINE: &str = "\r\x1b[K";

/// Dropping it clears the bar.
pub(crate) struct Progress {
    action: &'static str,
    unit: &'static str,
    terminal: bool,
    /// Since when the speed is measured, and how much was done by then.
    began: (Instant, u64),
    shown: Mutex<Instant>,
}

impl Progress {
    pub fn new(action: &'static str, unit: &'static str, done: u64) -> Self {
        let (now, terminal) = (Instant::now(), stderr().is_terminal());
        Self { action, unit, terminal, began: (now, done), shown: Mutex::new(now) }
    }

    pub fn set(&self, done: u64, total: u64) {
        self.set_described(done, total, || {
            format!("{} of {}", grouped(done), count(total, self.unit))
        });
    }

    /// [`Self::set`], with the figures in the caller's own words.
    pub fn set_described(&self, done: u64, total: u64, describe: impl FnOnce() -> String) {
        let mut shown = self.shown.lock();
        if shown.elapsed() < Duration::from_millis(if self.terminal { 100 } else { 5000 }) {
            return;
        }
        *shown = Instant::now();
        let mut figures = describe();
        if done > self.began.1 {
            let each = self.began.0.elapsed().as_secs_f64() / (done - self.began.1) as f64;
            let left = (each * total.saturating_sub(done) as f64) as u64;
            figures += &format!(", {}:{:02} left", left / 60, left % 60);
        }
        let _ = if self.terminal {
            let bar = "=".repeat((done as f64 / total.max(1) as f64 * WIDTH as f64) as usize);
            write!(stderr(), "{CLEAR_LINE}{} [{bar:WIDTH$}] {figures}", self.action)
        } else {
            writeln!(stderr(), "{}: {figures}", self.action)
        };
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.terminal {
            let _ = write!(stderr(), "{CLEAR_LINE}");
        }
    }
}
