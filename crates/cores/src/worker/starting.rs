//! Which waiting batch is started next.

use forebay_plan::Span;

use super::{Action, JobLoad, Reader, ReaderId, Scheduler, Status, Ticket, Urgency};

/// A reader's first waiting batch. The least is started first, so the order of the fields matters.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    urgency: Urgency,
    /// Teams with fewer batches in progress for their share go first.
    team_load: u64,
    /// Jobs with fewer batches in progress go first.
    job_in_progress: usize,
    /// Readers that wait for their next batch take turns. Of others, the one with the fewest bytes
    /// goes first.
    turn: u64,
    /// Earlier positions go first, so that the ranks of a job move through a window together.
    span: Span,
    reader: ReaderId,
    id: u64,
}

impl<B: Clone> Scheduler<B> {
    /// Starts the most urgent batch, if there is or can be room for it.
    pub(super) fn start_next(&mut self) -> Option<Action<B>> {
        let candidates = self.readers.iter().filter_map(|(&id, reader)| self.candidate(id, reader));
        let Candidate { urgency, span, reader, id, .. } = candidates.min()?;
        let JobLoad { profile, row_bytes, .. } = &self.jobs[&self.readers[&reader].job];
        let bytes = span.len() * profile.making_bytes(row_bytes.unwrap_or(profile.input_row_bytes));
        if !self.make_room(bytes, urgency, reader) {
            return None;
        }
        self.attempts += 1;
        self.readers.entry(reader).and_modify(|reader| reader.last_attempt = self.attempts);
        let ticket = Ticket { reader, id, attempt: self.attempts };
        self.set_status(&self.readers[&reader].batch_key(span), Status::InProgress(ticket), bytes);
        Some(Action::Make { ticket, span, urgent: urgency == Urgency::Next })
    }

    /// A reader's first waiting batch, unless its job has enough batches in progress.
    fn candidate(&self, reader_id: ReaderId, reader: &Reader) -> Option<Candidate> {
        let key = *reader.waiting.first()?;
        let (job, urgency) = (&self.jobs[&reader.job], reader.urgency(key));
        let mut limit = match job.row_bytes {
            Some(_) => job.profile.concurrency(self.threads),
            None => 1,
        };
        // Work ahead must not delay a batch that has to be made again.
        if urgency == Urgency::Next {
            limit *= 2;
        }
        // Ready batches with credit wait only for the link. While that is the limit, more batches
        // would drop out of the CPU's cache before they are sent, so these count as in progress.
        let ready = reader.ready.iter().take(limit);
        let waiting_for_link = ready.take_while(|key| !key.lacks_credit).count();
        if job.in_progress + waiting_for_link >= limit {
            return None;
        }
        let team = self.teams.get(&job.team);
        Some(Candidate {
            urgency,
            team_load: team.map_or(0, |team| (1e6 * team.in_progress as f64 / team.share) as u64),
            job_in_progress: job.in_progress,
            turn: if urgency == Urgency::Next { reader.last_attempt } else { reader.bytes },
            span: reader.wanted[&key.id].span,
            reader: reader_id,
            id: key.id,
        })
    }
}
