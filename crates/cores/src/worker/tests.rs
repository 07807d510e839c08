use forebay_compile::Reading;

use super::*;

const FIRST: ReaderId = ReaderId(1);
const SECOND: ReaderId = ReaderId(2);

/// Two readers of a job whose batches are one record of 10 bytes, and 20 while in progress.
fn scheduler(budget: u64) -> Scheduler<()> {
    let profile = Profile {
        reading: Reading::Direct,
        batch_size: 1,
        input_row_bytes: 10,
        output_row_bytes: Some(10),
        window_rows: 1,
        window_bytes: 0,
        is_local: true,
        part_rows: 1,
    };
    let mut scheduler = Scheduler::new(3, budget);
    for reader in [FIRST, SECOND] {
        scheduler.handle_hello(reader, "job".into(), profile, false);
    }
    scheduler
}

fn want(scheduler: &mut Scheduler<()>, reader: ReaderId, id: u64, credit: bool) {
    let span = Span { epoch: 0, start: id, end: id + 1 };
    scheduler.handle_want(reader, Want { id, span, credit, copies: 1 }).unwrap();
}

/// Has a reader take a batch that two will. Returns whether it had to be made.
fn take_shared(scheduler: &mut Scheduler<()>, reader: ReaderId, id: u64) -> bool {
    let span = Span { epoch: 0, start: id, end: id + 1 };
    scheduler.handle_want(reader, Want { id, span, credit: true, copies: 2 }).unwrap();
    let (started, mut sent) = poll(scheduler);
    for &ticket in &started {
        scheduler.handle_made(ticket, (), 10);
    }
    sent.extend(poll(scheduler).1);
    assert_eq!(sent, [id]);
    scheduler.handle_sent(reader);
    !started.is_empty()
}

/// The batches that it starts now, and the ids of those that it sends.
fn poll(scheduler: &mut Scheduler<()>) -> (Vec<Ticket>, Vec<u64>) {
    let (mut started, mut sent) = (Vec::new(), Vec::new());
    while let Some(action) = scheduler.poll_action() {
        match action {
            Action::Make { ticket, .. } => started.push(ticket),
            Action::Send { id, .. } => sent.push(id),
            Action::Cancel(_) => {}
        }
    }
    (started, sent)
}

#[test]
fn a_batch_is_made_ahead_but_sent_only_with_credit_and_one_at_a_time() {
    let mut scheduler = scheduler(1000);
    want(&mut scheduler, FIRST, 0, false);
    want(&mut scheduler, FIRST, 1, false);
    for ticket in poll(&mut scheduler).0 {
        scheduler.handle_made(ticket, (), 10);
    }
    assert!(poll(&mut scheduler).1.is_empty());
    want(&mut scheduler, FIRST, 0, true);
    want(&mut scheduler, FIRST, 1, true);
    assert_eq!(poll(&mut scheduler).1, [0]);
    scheduler.handle_sent(FIRST);
    assert_eq!(poll(&mut scheduler).1, [1]);
    scheduler.handle_gone(FIRST);
    assert_eq!(scheduler.used(), 0);
}

#[test]
fn a_stalled_reader_gives_way_to_one_that_needs_its_next_batch() {
    let mut scheduler = scheduler(25);
    want(&mut scheduler, FIRST, 0, false);
    let ticket = poll(&mut scheduler).0[0];
    scheduler.handle_made(ticket, (), 10);
    want(&mut scheduler, SECOND, 7, true);
    let started = poll(&mut scheduler).0;
    assert_eq!((started.len(), started[0].reader, scheduler.used()), (1, SECOND, 20));
}

#[test]
fn batches_far_over_their_estimate_are_evicted_except_the_first() {
    let mut scheduler = scheduler(1000);
    for id in 0..4 {
        want(&mut scheduler, FIRST, id, false);
    }
    let started = poll(&mut scheduler).0;
    assert_eq!(started.len(), 4);
    for ticket in started {
        scheduler.handle_made(ticket, (), 600);
    }
    assert_eq!((poll(&mut scheduler).0, scheduler.used()), (vec![], 600));
    want(&mut scheduler, FIRST, 0, true);
    assert_eq!(poll(&mut scheduler).1, [0]);
}

#[test]
fn a_batch_in_progress_is_shared_and_outlives_the_reader_that_it_was_started_for() {
    let mut scheduler = scheduler(1000);
    want(&mut scheduler, FIRST, 0, true);
    let started = poll(&mut scheduler).0;
    want(&mut scheduler, SECOND, 0, true);
    scheduler.handle_gone(FIRST);
    assert_eq!(scheduler.poll_action(), None);
    scheduler.handle_made(started[0], (), 10);
    assert_eq!(poll(&mut scheduler), (vec![], vec![0]));
}

#[test]
fn a_batch_is_kept_until_its_last_copy_is_sent_or_its_time_is_up() {
    let mut scheduler = scheduler(1000);
    assert!(take_shared(&mut scheduler, FIRST, 0) && take_shared(&mut scheduler, FIRST, 1));
    assert!(!take_shared(&mut scheduler, SECOND, 0));
    for _ in 0..=KEPT_TICKS {
        assert_eq!(scheduler.used(), 10);
        scheduler.handle_tick();
    }
    assert_eq!(scheduler.used(), 0);
    assert!(take_shared(&mut scheduler, SECOND, 1));
}

#[test]
fn a_reader_that_lags_holds_up_nobody_and_has_its_batch_made_again() {
    let mut scheduler = scheduler(50);
    assert!((0..20).all(|id| take_shared(&mut scheduler, FIRST, id) && scheduler.used() <= 50));
    assert!(!take_shared(&mut scheduler, SECOND, 19));
    assert!(take_shared(&mut scheduler, SECOND, 0));
}

#[test]
fn a_failure_is_not_handed_to_a_reader_that_comes_later() {
    let mut scheduler = scheduler(1000);
    want(&mut scheduler, FIRST, 0, false);
    let ticket = poll(&mut scheduler).0[0];
    scheduler.handle_made(ticket, (), 0);
    assert!(take_shared(&mut scheduler, SECOND, 0));
}
