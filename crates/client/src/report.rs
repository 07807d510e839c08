//! A loader's statistics as text.

use std::{fmt, time::Duration};

use crate::{Limit, Stats};

impl Stats {
    /// The limit in words, once there is one.
    pub(crate) fn cause(&self) -> Option<String> {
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

    fn percent(&self, time: Duration) -> f64 {
        let total = self.stages.iter().map(|stage| stage.1).sum::<Duration>() + self.storage;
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
        let stages = self.stages.iter().map(|(name, time)| (name.as_str(), *time));
        let storage = Some(("waiting for storage", self.storage)).filter(|row| !row.1.is_zero());
        for (name, time) in stages.chain(storage) {
            let each = 1e3 * time.as_secs_f64() / self.batches.max(1) as f64;
            write!(f, "\n  {name:<20} {each:>10.3} ms {:>4.0}%", self.percent(time))?;
        }
        self.advice.iter().try_for_each(|advice| write!(f, "\nadvice: {advice}"))
    }
}
