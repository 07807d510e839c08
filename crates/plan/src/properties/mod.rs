//! Seeded property tests and golden tests of the order, the tails and resuming.

mod interleave;

use std::collections::HashSet;

use crate::*;

/// Stages such as `shuffle buffer_size=8; batch size=2`.
fn sequence(stages: &str) -> Sequence {
    let mut text = String::from("source.kind = 'read_files'\n");
    for stage in stages.split(';').filter(|stage| !stage.trim().is_empty()) {
        let mut words = stage.split_whitespace();
        text += &format!("[[stage]]\nkind = '{}'\n", words.next().unwrap());
        text.extend(words.map(|argument| format!("{argument}\n")));
    }
    Plan::from_toml(&text).unwrap().sequence().clone()
}

fn numbers(order: &Order, epoch: u64, positions: std::ops::Range<u64>) -> Vec<u64> {
    let span = Span { epoch, start: positions.start, end: positions.end };
    order.records(span).iter().map(|record| record.number).collect()
}

/// Every rank's spans from `position`, with the position after each step.
fn steps(sequence: &Sequence, records: u64, ranks: u64, position: u64) -> Vec<(Vec<Span>, u64)> {
    let schedules: Vec<_> = (0..ranks)
        .map(|r| Schedule::new(sequence, records, Layout::new(r, ranks).unwrap()))
        .collect();
    let (mut cursor, mut steps) = (Cursor { epoch: 0, position }, Vec::new());
    let expected = schedules[0].remaining(position).unwrap();
    while let Some((_, after)) = schedules[0].next(cursor) {
        assert_eq!(schedules[0].remaining(cursor.position), Some(expected - steps.len() as u64));
        let next: Vec<_> =
            schedules.iter().map(|schedule| schedule.next(cursor).unwrap()).collect();
        assert!(next.iter().all(|(_, own)| *own == after), "ranks disagree on the state");
        steps.push((next.iter().map(|(span, _)| *span).collect(), after.position));
        cursor = after;
    }
    assert_eq!(steps.len() as u64, expected);
    steps
}

fn positions(steps: &[(Vec<Span>, u64)]) -> Vec<u64> {
    steps.iter().flat_map(|(spans, _)| spans).flat_map(|span| span.start..span.end).collect()
}

fn random_manifest(draws: &mut Draws) -> Manifest {
    let (shards, most) = [(1, 900), (7, 60), (3000, 3)][draws.below(3) as usize];
    let counts: Vec<_> = (0..shards).map(|_| draws.below(most)).chain([1]).collect();
    let mut manifest = Manifest::of_counts(&counts, 1 << draws.below(22));
    for Shard { summary, .. } in &mut manifest.shards {
        if summary.records > 1 && draws.chance(0.2) {
            let first = 1 + draws.below(summary.records - 1);
            summary.blocks = vec![first, summary.records - first];
        }
    }
    manifest
}

#[test]
fn a_pass_holds_each_kept_record_once_and_seeking_agrees() {
    for seed in 0..150 {
        let mut draws = Draws::new(seed);
        let manifest = random_manifest(&mut draws);
        let skip = draws.below(manifest.records());
        let take = 1 + draws.below(manifest.records() - skip);
        let block = 1 + draws.below(9);
        let sized = format!("shuffle block_size={block} buffer_size={}", block + draws.below(90));
        let shuffle = ["", "shuffle", &sized][draws.below(3) as usize];
        let sequence = sequence(&format!("skip n={skip}; take n={take}; {shuffle}"));
        let order = Order::new(&sequence, &manifest, seed);
        let mut all = numbers(&order, 1, 0..take);
        let start = draws.below(take);
        let fresh = Order::new(&sequence, &manifest, seed);
        assert_eq!(numbers(&fresh, 1, start..take), all[start as usize..], "seed {seed}");
        assert!(order.window_around(1, start).contains(&start), "seed {seed}");
        if !shuffle.is_empty() {
            all.sort_unstable();
        }
        assert!(all.into_iter().eq(skip..skip + take), "seed {seed}");
    }
}

#[test]
fn epochs_repeats_and_seeds_all_differ() {
    let (manifest, sequence) = (Manifest::of_counts(&[20, 30], 100), sequence("repeat; shuffle"));
    let order = |seed| Order::new(&sequence, &manifest, seed);
    let passes = [(0, 0, 0), (0, 0, 50), (0, 1, 0), (1, 0, 0)];
    let passes = passes.map(|(seed, epoch, start)| numbers(&order(seed), epoch, start..start + 50));
    assert_eq!(HashSet::from(passes).len(), 4);
}

#[test]
fn ordering_stages_compose_like_iterators() {
    for seed in 0..3000 {
        let mut draws = Draws::new(seed);
        let (records, size) = (draws.below(14), 1 + draws.below(4) as usize);
        let mut model: Vec<Vec<u64>> = (0..records).map(|record| vec![record]).collect();
        let (mut stages, batch_at, mut rounds) = (String::new(), draws.below(5), 0);
        for index in 0..6 {
            let n = draws.below(9) as usize;
            if index == batch_at {
                let drop = draws.chance(0.5);
                stages += &format!("batch size={size} drop_remainder={drop};");
                model = model.chunks(size).map(<[_]>::concat).collect();
                model.retain(|batch| !drop || batch.len() == size);
            } else if draws.chance(0.4) && rounds == 0 {
                rounds += u64::from(index > batch_at);
                stages += &format!("repeat count={};", n % 4);
                model = (0..n % 4).flat_map(|_| model.clone()).collect();
            } else if draws.chance(0.5) {
                stages += &format!("skip n={};", n / 3);
                model.drain(..(n / 3).min(model.len()));
            } else {
                stages += &format!("take n={};", n * 2);
                model.truncate(n * 2);
            }
        }
        let sequence = sequence(&stages);
        let order = Order::new(&sequence, &Manifest::of_counts(&[records], 8), 0);
        let spans = steps(&sequence, records, 1, 0).into_iter().map(|(spans, _)| spans[0]);
        let batches: Vec<_> = spans.map(|span| numbers(&order, 0, span.start..span.end)).collect();
        assert_eq!(batches, model, "{records} records: {stages}");
    }
}

#[test]
fn an_endless_pipeline_has_no_length_until_it_is_cut() {
    let len = |stages, records| {
        Schedule::new(&sequence(stages), records, Layout::new(0, 2).unwrap()).len()
    };
    assert_eq!(len("repeat; batch size=4", 10), None);
    assert_eq!(len("batch size=4; repeat", 10), None);
    assert_eq!(len("repeat; batch size=4; skip n=3", 10), None);
    assert_eq!(len("repeat; batch size=4; take n=7", 10), Some(7));
    assert_eq!(len("repeat; batch size=4; take n=7; repeat count=3", 10), Some(21));
    assert_eq!(len("batch size=4; repeat; take n=9", 10), Some(9));
    assert_eq!(len("repeat; take n=9223372036854775807; batch size=4", 10), None);
    assert_eq!(len("repeat; batch size=4", 0), Some(0));
    assert_eq!(len("batch size=9 drop_remainder=true; repeat", 10), Some(0));
}

#[test]
fn ranks_get_equal_steps_with_nothing_dropped_or_repeated() {
    for (records, size, ranks) in
        (0..70).flat_map(|n| (1..6).flat_map(move |b| (1..8).map(move |r| (n, b, r))))
    {
        let all = steps(&sequence(&format!("batch size={size}")), records, ranks, 0);
        assert!(positions(&all).into_iter().eq(0..records));
        let lens: Vec<_> = all.iter().flat_map(|(spans, _)| spans).map(|span| span.len()).collect();
        assert!(lens.iter().all(|&len| len <= size));
        let forced = records < lens.len() as u64;
        assert_eq!(lens.contains(&0), forced, "{records} records, {size} to each of {ranks}");
        let whole = sequence(&format!("batch size={size} drop_remainder=true"));
        let kept = records - records % (size * ranks);
        assert!(positions(&steps(&whole, records, ranks, 0)).into_iter().eq(0..kept));
    }
}

#[test]
fn resuming_under_any_layout_loses_and_repeats_nothing() {
    for seed in 0..2000 {
        let mut draws = Draws::new(seed);
        let (records, rounds) = (draws.below(120), 1 + draws.below(2));
        let (mut seen, mut position) = (Vec::new(), 0);
        for last in [false, false, true] {
            let size = 1 + draws.below(6);
            let sequence = sequence(&format!("batch size={size}; repeat count={rounds}"));
            let ranks = 1 + draws.below(6);
            let all = steps(&sequence, records, ranks, position);
            let taken = if last { all.len() } else { draws.below(all.len() as u64 + 1) as usize };
            seen.extend(positions(&all[..taken]));
            position = all[..taken].last().map_or(position, |step| step.1);
            assert_eq!(steps(&sequence, records, ranks, position), all[taken..], "seed {seed}");
        }
        assert!(seen.into_iter().eq(0..records * rounds), "seed {seed}");
    }
}

/// Classes per batch of 256 relative to a perfect shuffle, on data sorted into 1,000 classes.
fn mixing(shards: usize, records: u64, record_bytes: u64, shuffle: &str) -> f64 {
    let manifest = Manifest::of_counts(&vec![records; shards], record_bytes);
    let order = Order::new(&sequence(shuffle), &manifest, 0);
    let classes = |batch: u64| {
        let start = batch * manifest.records() / 8;
        let numbers = numbers(&order, 0, start..start + 256).into_iter();
        numbers.map(|number| number * 1000 / manifest.records()).collect::<HashSet<_>>().len()
    };
    (0..8).map(classes).sum::<usize>() as f64 / 8.0 / (1000.0 * (1.0 - 0.999f64.powi(256)))
}

#[test]
fn the_default_shuffle_mixes_data_sorted_by_class() {
    for (name, quality) in [
        ("photos", mixing(1024, 1251, 110_000, "shuffle")),
        ("small table", mixing(8, 62_500, 500, "shuffle")),
        ("large table", mixing(256, 1_000_000, 500, "shuffle")),
    ] {
        assert!(quality > 0.6, "{name}: {quality}");
    }
    assert!(mixing(1024, 1251, 110_000, "shuffle block_size=1") > 0.95);
    assert!(mixing(1024, 1251, 110_000, "shuffle block_size=64") < 0.2);
}

#[test]
fn golden_orders() {
    let mut imposed = Manifest::of_counts(&[90_000; 40], 700);
    imposed.shards.iter_mut().for_each(|shard| shard.summary.blocks = vec![50_000, 40_000]);
    let resident = Manifest { resident: true, ..Manifest::of_counts(&[50_000], 3072) };
    let cases = [
        (Manifest::of_counts(&[5, 0, 7], 100), "shuffle; repeat count=2; repeat", 40),
        (Manifest::of_counts(&[1251; 1024], 110_000), "shuffle", 1_000_000),
        (Manifest::of_counts(&[62_500; 8], 500), "shuffle", 400_000),
        (Manifest::of_counts(&[100; 5000], 500), "shuffle buffer_size=1000", 333_333),
        (Manifest::of_counts(&[100_000_000; 256], 20), "shuffle", 20_000_000_000),
        (imposed, "skip n=7; shuffle", 3_000_000),
        (resident, "shuffle", 0),
    ];
    let lines = cases.map(|(manifest, stages, start)| {
        let order = Order::new(&sequence(stages), &manifest, 7);
        let records = numbers(&order, 3, start..start + 6);
        let Identity { fingerprint, order, .. } = Identity::new(&order, &manifest);
        format!("{fingerprint} {order} {records:?}\n")
    });
    assert_eq!(lines.concat(), include_str!("../../fixtures/orders.txt"));
}

fn identity(stages: &str, manifest: &Manifest, seed: u64) -> Identity {
    Identity::new(&Order::new(&sequence(stages), manifest, seed), manifest)
}

#[test]
fn a_state_is_refused_exactly_where_bytes_or_blocks_change_the_order() {
    let counts = [64; 200];
    let with_blocks = |blocks: &[u64]| {
        let mut manifest = Manifest::of_counts(&counts, 100);
        manifest.shards[7].summary.blocks = blocks.to_vec();
        manifest
    };
    // Other columns change the bytes once read, and not the files.
    let with_bytes = |bytes| {
        let mut manifest = Manifest::of_counts(&counts, 100);
        for shard in &mut manifest.shards {
            shard.summary.bytes = bytes;
        }
        manifest
    };
    let manifests = [
        with_bytes(1 << 10),
        with_bytes(1 << 20),
        with_bytes(2 << 30),
        with_blocks(&[32, 32]),
        with_blocks(&[16, 48]),
    ];
    let schedule = Schedule::new(&sequence(""), 1, Layout::new(0, 1).unwrap());
    let mut refusals = 0;
    for stages in ["shuffle buffer_size=128 block_size=8", "take n=5000"] {
        let epoch = |manifest| numbers(&Order::new(&sequence(stages), manifest, 1), 0, 0..5000);
        for saved in &manifests {
            let state = State::new(identity(stages, saved, 1), Cursor::default(), None);
            let state = State::from_json(&state.to_json()).unwrap();
            for own in &manifests {
                let is_refused = state.resume(&identity(stages, own, 1), &schedule).is_err();
                assert_eq!(is_refused, epoch(saved) != epoch(own), "{stages}");
                refusals += usize::from(is_refused);
            }
        }
    }
    assert_eq!(refusals, 18);
}

#[test]
fn a_state_loads_only_where_it_means_the_same() {
    let manifest = Manifest::of_counts(&[40, 60], 100);
    let schedule =
        |rank| Schedule::new(&sequence("batch size=8"), 100, Layout::new(rank, 2).unwrap());
    let (own, cursor) = (identity("shuffle", &manifest, 1), Cursor { epoch: 2, position: 32 });
    let unordered = Unordered::new(&schedule(0), (1..64).collect());
    let json = State::new(own.clone(), cursor, Some(unordered)).to_json();
    assert!(json.len() < 1000);
    let state = State::from_json(&json).unwrap();
    assert_eq!(state.resume(&own, &schedule(0)).unwrap().0, cursor);
    let other = Manifest::of_counts(&[40, 61], 100);
    for (identity, rank, difference) in [
        (identity("shuffle", &other, 1), 0, "data fingerprint"),
        (identity("shuffle", &manifest, 2), 0, "seed is 1"),
        (identity("shuffle buffer_size=9", &manifest, 1), 0, "order"),
        (identity("shuffle; batch size=8; repeat", &manifest, 1), 0, "batch().repeat()"),
        (own, 1, "rank 0 of 2"),
    ] {
        let error = state.resume(&identity, &schedule(rank)).unwrap_err();
        assert!(error.message().contains(difference), "{error}");
    }
    assert!(State::from_json(r#"{"version": 2}"#).unwrap_err().message().contains("upgrade"));
}
