//! A loader's statistics as text.

use std::{fmt, time::Duration};

use crate::{Limit, Stats};

impl Stats {
    /// What to log when these are the statistics of a `period` in which the trainer was starved.
    pub(crate) fn starvation_warning(&self, period: Duration) -> String {
        format!(
            "the trainer has waited for input for {:.0}% of the last {} s, and the limit is {}: \
             {}; the loader's report() has more",
            100.0 * self.wait_share,
            period.as_secs(),
            self.cause().unwrap_or_default(),
            self.remedy.as_deref().unwrap_or_default()
        )
    }

    /// The limit in words, once there is one.
    fn cause(&self) -> Option<String> {
        let (stage, time) = self.stages.first()?;
        Some(match self.limit? {
            Limit::Trainer => "the trainer itself".into(),
            Limit::Network => "the network between the workers and the trainer".into(),
            Limit::Storage => format!(
                "storage, which leaves the threads idle for {:.0}% of their time",
                self.percent(self.storage)
            ),
            Limit::Stage => {
                format!("{stage}, which takes {:.0}% of the threads' time", self.percent(*time))
            }
        })
    }

    fn write_row(&self, f: &mut fmt::Formatter<'_>, name: &str, time: Duration) -> fmt::Result {
        let milliseconds = 1e3 * time.as_secs_f64() / self.batches.max(1) as f64;
        write!(f, "\n  {name:<20} {milliseconds:>10.3} ms {:>4.0}%", self.percent(time))
    }

    fn percent(&self, time: Duration) -> f64 {
        let total = self.stages.iter().map(|(_, time)| *time).sum::<Duration>() + self.storage;
        100.0 * time.div_duration_f64(total.max(Duration::from_nanos(1)))
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some(cause), Some(remedy)) = (self.cause(), &self.remedy) else {
            return f.write_str("there is nothing to report until two batches have been read");
        };
        let waiting = 100.0 * self.wait_share;
        writeln!(f, "step: {:.1?}, of which {waiting:.0}% is waiting for input", self.step)?;
        writeln!(f, "limit: {cause}")?;
        writeln!(f, "remedy: {remedy}")?;
        write!(f, "thread time for each batch, over {} batches:", self.batches)?;
        for (name, time) in &self.stages {
            self.write_row(f, name, *time)?;
        }
        if !self.storage.is_zero() {
            self.write_row(f, "waiting for storage", self.storage)?;
        }
        for advice in &self.advice {
            write!(f, "\nadvice: {advice}")?;
        }
        Ok(())
    }
}
