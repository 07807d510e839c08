//! The promises of `shuffle(interleave=N)`.

use std::collections::{HashMap, HashSet};

use super::{identity, numbers, positions, sequence, steps};
use crate::*;

/// Shards with these imposed blocks.
fn imposed(shards: &[Vec<u64>], record_bytes: u64) -> Manifest {
    let counts: Vec<u64> = shards.iter().map(|blocks| blocks.iter().sum()).collect();
    let mut manifest = Manifest::of_counts(&counts, record_bytes);
    for (shard, blocks) in manifest.shards.iter_mut().zip(shards) {
        shard.summary.blocks.clone_from(blocks);
    }
    manifest
}

/// Very unequal imposed blocks, among plain and empty shards. Some make several groups.
fn random_manifest(draws: &mut Draws) -> Manifest {
    let shapes = [(1, 30, 7), (12, 4, 6), (12, 2, 8), (40, 1, 6), (1500, 1, 2)];
    let (count, most_blocks, most_bits) = shapes[draws.below(5) as usize];
    let mut shards = Vec::new();
    for _ in 0..count {
        let mut blocks = Vec::new();
        for _ in 0..=draws.below(most_blocks) {
            let longest = 1 << draws.below(most_bits);
            blocks.push(1 + draws.below(longest));
        }
        shards.push(blocks);
        if draws.chance(0.1) {
            shards.push(Vec::new());
        }
    }
    let mut manifest = imposed(&shards, 1 << draws.below(22));
    for shard in &mut manifest.shards[1..] {
        if draws.chance(0.2) {
            shard.summary.blocks.clear();
        }
    }
    manifest
}

fn random_shuffle(draws: &mut Draws) -> String {
    let interleave = [1, 2, 3, 8, 50, i64::MAX][draws.below(6) as usize];
    let block = 1 + draws.below(9);
    let sizes = format!("block_size={block} buffer_size={}", block + draws.below(90));
    format!("shuffle interleave={interleave} {}", if draws.chance(0.7) { &sizes } else { "" })
}

/// A shuffle with random slices before and after it, and repeats.
fn random_stages(draws: &mut Draws, records: u64) -> String {
    let (skip, inner_skip) = (draws.below(records / 2 + 1), draws.below(records / 4 + 1));
    let take = 1 + draws.below(records);
    let shuffle = random_shuffle(draws);
    format!(
        "skip n={skip}; {shuffle}; skip n={inner_skip}; take n={take}; repeat count=3; skip n=1"
    )
}

/// Every record of a block, as its shard and its number there.
fn records_of(blocks: &[Block]) -> HashSet<(usize, u64)> {
    let mut records = HashSet::new();
    for block in blocks {
        records.extend(block.records.clone().map(|number| (block.shard, number)));
    }
    records
}

/// The bundles of epoch 0's first `len` positions.
fn bundles(order: &Order, len: u64) -> Vec<Bundle> {
    let (mut bundles, mut position) = (Vec::new(), 0);
    while position < len {
        let bundle = order.bundle_around(0, position);
        assert_eq!(bundle.positions.start, position);
        position = bundle.positions.end;
        bundles.push(bundle);
    }
    bundles
}

#[test]
fn a_pass_holds_each_kept_record_once_and_seeking_agrees() {
    for seed in 0..150 {
        let mut draws = Draws::new(seed);
        let manifest = random_manifest(&mut draws);
        let skip = draws.below(manifest.records());
        let take = 1 + draws.below(manifest.records() - skip);
        let shuffle = random_shuffle(&mut draws);
        let sequence = sequence(&format!("skip n={skip}; take n={take}; {shuffle}"));
        let mut all = numbers(&Order::new(&sequence, &manifest, seed), 1, 0..take);
        for _ in 0..3 {
            let start = draws.below(take);
            let end = take.min(start + 20);
            let found = numbers(&Order::new(&sequence, &manifest, seed), 1, start..end);
            assert_eq!(found, all[start as usize..end as usize], "seed {seed}");
        }
        all.sort_unstable();
        assert!(all.into_iter().eq(skip..skip + take), "seed {seed}");
    }
}

#[test]
fn slices_and_repeats_cut_the_whole_passes() {
    for seed in 0..60 {
        let mut draws = Draws::new(seed);
        let manifest = random_manifest(&mut draws);
        let (records, shuffle) = (manifest.records(), random_shuffle(&mut draws));
        let order = |stages: String| Order::new(&sequence(&stages), &manifest, seed);
        let whole = numbers(&order(format!("{shuffle}; repeat count=3")), 0, 0..3 * records);
        let skip = draws.below(records);
        let take = 1 + draws.below(records - skip);
        let mut expected = Vec::new();
        for pass in whole.chunks(records as usize) {
            assert_eq!(pass.iter().collect::<HashSet<_>>().len(), pass.len(), "seed {seed}");
            expected.extend(&pass[skip as usize..][..take as usize]);
        }
        let cut =
            order(format!("{shuffle}; skip n={skip}; take n={take}; repeat count=3; skip n=2"));
        let expected: &[u64] = &expected[2..];
        assert_eq!(numbers(&cut, 0, 0..3 * take - 2), expected, "seed {seed}");
    }
}

#[test]
fn epochs_repeats_and_seeds_deal_other_bundles() {
    let manifest = imposed(&vec![vec![10]; 40], 100);
    let sequence = sequence("shuffle interleave=8; repeat");
    let first_bundles =
        [(0, 0, 0), (0, 0, 400), (0, 1, 0), (1, 0, 0)].map(|(seed, epoch, start)| {
            Order::new(&sequence, &manifest, seed).bundle_around(epoch, start).blocks
        });
    assert_eq!(HashSet::from(first_bundles).len(), 4);
}

#[test]
fn resuming_under_other_layouts_gives_the_rest_of_the_records() {
    for seed in 0..40 {
        let mut draws = Draws::new(seed);
        let manifest = random_manifest(&mut draws);
        let records = manifest.records();
        let stages = random_stages(&mut draws, records);
        let unbroken = Order::new(&sequence(&stages), &manifest, seed);
        let len = sequence(&stages).round_len(records).unwrap();
        let mut state = State::new(Identity::new(&unbroken, &manifest), Cursor::default(), None);
        let mut seen = Vec::new();
        for is_last in [false, false, true] {
            let sequence = sequence(&format!("{stages}; batch size={}", 1 + draws.below(40)));
            let (order, ranks) = (Order::new(&sequence, &manifest, seed), 1 + draws.below(6));
            let identity = Identity::new(&order, &manifest);
            let schedule = Schedule::new(&sequence, records, Layout::new(0, ranks).unwrap());
            let saved = State::from_json(&state.to_json()).unwrap();
            let (mut cursor, _) = saved.resume(&identity, &schedule).unwrap();
            let mut taken = steps(&sequence, records, ranks, cursor.position);
            if !is_last {
                taken.truncate(draws.below(taken.len() as u64 + 1) as usize);
            }
            let positions = positions(&taken);
            if let Some(&first) = positions.first() {
                assert!(positions.iter().copied().eq(first..first + positions.len() as u64));
                seen.extend(numbers(&order, 0, first..first + positions.len() as u64));
            }
            cursor.position = taken.last().map_or(cursor.position, |step| step.1);
            state = State::new(identity, cursor, None);
        }
        assert_eq!(seen, numbers(&unbroken, 0, 0..len), "seed {seed}");
    }
}

#[test]
fn windows_lie_within_bundles_whose_blocks_hold_their_records() {
    for seed in 0..60 {
        let mut draws = Draws::new(seed);
        let manifest = random_manifest(&mut draws);
        let mut stages = random_stages(&mut draws, manifest.records());
        if draws.chance(0.2) {
            stages = "shuffle buffer_size=30; skip n=1; repeat count=2".to_owned();
        }
        let order = Order::new(&sequence(&stages), &manifest, seed);
        let len = sequence(&stages).round_len(manifest.records()).unwrap();
        let is_imposed = |shard: usize| !manifest.shards[shard].summary.blocks.is_empty();
        for bundle in bundles(&order, len) {
            let (start, end) = (bundle.positions.start, bundle.positions.end);
            assert!(end <= len && order.bundle_around(0, end - 1) == bundle, "seed {seed}");
            assert!(bundle.blocks.iter().all(|block| is_imposed(block.shard)), "seed {seed}");
            let held = records_of(&bundle.blocks);
            for piece in order.pieces(Span { epoch: 0, start, end }) {
                let run = piece.positions;
                assert!(start <= run.start && run.end <= end, "seed {seed}");
                assert_eq!(order.window_around(0, run.end - 1), run, "seed {seed}");
                let window = order.window(piece.window);
                assert_eq!(order.window_blocks(piece.window), window.blocks);
                for record in records_of(&window.blocks) {
                    assert_eq!(held.contains(&record), is_imposed(record.0), "seed {seed}");
                }
            }
        }
    }
}

#[test]
fn an_order_knows_whether_it_is_one_window() {
    let mut answers = HashSet::new();
    for seed in 0..100 {
        let mut draws = Draws::new(seed);
        let manifest = random_manifest(&mut draws);
        let shuffle = random_shuffle(&mut draws);
        for stages in ["", "shuffle buffer_size=300", &shuffle] {
            let order = Order::new(&sequence(stages), &manifest, seed);
            let is_one_window = order.window_around(2, 0) == (0..manifest.records());
            assert_eq!(order.is_one_window(), is_one_window, "seed {seed}: {stages}");
            answers.insert((order.is_interleaved(), is_one_window));
        }
    }
    assert_eq!(answers.len(), 4);
    let empty = sequence("take n=0; shuffle interleave=2");
    assert!(Order::new(&empty, &imposed(&[vec![5]], 1), 0).is_one_window());
}

#[test]
fn equal_blocks_are_dealt_evenly_with_no_remainder() {
    // The largest counts make several groups, unless that would leave a group too small.
    for count in (1..40).chain([1100, 2500]) {
        let manifest = imposed(&vec![vec![2]; count], 100);
        for interleave in [1, 2, 3, 4, 7, 16, 1000, 5000] {
            let stages = format!("shuffle buffer_size=16 interleave={interleave}");
            let order = Order::new(&sequence(&stages), &manifest, 0);
            for bundle in bundles(&order, manifest.records()) {
                let len = bundle.blocks.len();
                let is_enough = len == count || 3 * len >= 2 * interleave;
                assert!(is_enough && 2 * len <= 3 * interleave, "{len} of {count}: {stages}");
            }
        }
    }
}

/// The inverse of the chance that two records of a batch share a block, for 8 batches of 256.
fn blocks_in_batches(order: &Order, records: u64) -> [f64; 8] {
    std::array::from_fn(|batch| {
        let window = order.window_around(0, batch as u64 * records / 8);
        let mut counts = HashMap::new();
        for record in order.records(Span { epoch: 0, start: window.start, end: window.start + 256 })
        {
            *counts.entry(order.origin(record).0).or_insert(0.0) += 1.0;
        }
        256.0 * 255.0 / counts.values().map(|count| count * (count - 1.0)).sum::<f64>()
    })
}

#[test]
fn a_batch_draws_on_about_as_many_blocks_as_asked_however_unequal_they_are() {
    for seed in 0..24 {
        let mut draws = Draws::new(seed);
        let mut shards = Vec::new();
        for number in 0..600 {
            shards.push(vec![match seed % 4 {
                0 => 20_000,
                1 => 1 + draws.below(40_000),
                2 => 1 << draws.below(17),
                _ if number % 10 == 0 => 100_000,
                _ => 100,
            }]);
        }
        let manifest = imposed(&shards, 100);
        let interleave = [4, 8, 16][draws.below(3) as usize];
        let stages = format!("shuffle buffer_size=2048 block_size=2 interleave={interleave}");
        let order = Order::new(&sequence(&stages), &manifest, seed);
        for blocks in blocks_in_batches(&order, manifest.records()) {
            let share = blocks / interleave as f64;
            assert!((0.65..1.5).contains(&share), "seed {seed}: {blocks} for {interleave}");
        }
        let largest = shards.iter().flatten().max().unwrap();
        for Bundle { positions, .. } in bundles(&order, manifest.records()) {
            assert!(positions.end - positions.start <= 2 * interleave * largest, "seed {seed}");
        }
    }
}

#[test]
fn a_huge_plain_shard_does_not_enlarge_the_bundles() {
    let mut manifest = imposed(&[vec![100; 63], vec![1_000_000]], 100);
    manifest.shards[1].summary.blocks.clear();
    let order = Order::new(&sequence("shuffle interleave=8"), &manifest, 0);
    let bundles = bundles(&order, manifest.records());
    assert!(bundles.iter().all(|bundle| (7..=8).contains(&bundle.blocks.len())));
}

#[test]
fn plain_data_ignores_interleave_and_lends_its_default_sizes() {
    let plain = Manifest::of_counts(&[3000; 12], 5000);
    let order = |stages, manifest| Order::new(&sequence(stages), manifest, 1);
    let (with, without) = (order("shuffle interleave=2", &plain), order("shuffle", &plain));
    assert!(!with.is_interleaved());
    assert_eq!(numbers(&with, 0, 0..36_000), numbers(&without, 0, 0..36_000));
    assert_eq!(Identity::new(&with, &plain), Identity::new(&without, &plain));
    let compressed = imposed(&vec![vec![3000]; 12], 5000);
    assert_eq!(order("shuffle interleave=2", &compressed).sizes(), without.sizes());
}

#[test]
fn a_state_refuses_another_interleave_or_other_blocks() {
    let (manifest, recut) = (imposed(&[vec![10; 8]], 100), imposed(&[vec![20; 4]], 100));
    let identity = |more, manifest| identity(&format!("shuffle buffer_size=8 {more}"), manifest, 0);
    let own = identity("interleave=2", &manifest);
    assert_eq!(own.order, "source.shuffle(8, block_size=1, interleave=2)");
    let state = State::new(own.clone(), Cursor::default(), None);
    let schedule = Schedule::new(&sequence(""), 80, Layout::new(0, 1).unwrap());
    assert!(state.resume(&own, &schedule).is_ok());
    for (other, difference) in [
        (identity("interleave=3", &manifest), "interleave=3"),
        (identity("", &manifest), "interleave=2"),
        (identity("interleave=2", &recut), "other blocks"),
    ] {
        assert_ne!(other.blocks, own.blocks);
        let error = state.resume(&other, &schedule).unwrap_err();
        assert!(error.message().contains(difference), "{error}");
    }
}

#[test]
fn golden_orders() {
    let unequal: Vec<_> = (1..60).map(|shard| vec![shard * 900, 50_000, 7]).collect();
    let mut mixed = imposed(&unequal, 700);
    mixed.shards.iter_mut().step_by(3).for_each(|shard| shard.summary.blocks.clear());
    let cases = [
        (imposed(&[vec![5], vec![], vec![3, 4]], 100), "shuffle interleave=2; repeat", 40),
        (imposed(&vec![vec![1_000_000]; 4], 1000), "shuffle interleave=16", 3_000_000),
        (imposed(&vec![vec![1_000_000]; 3000], 1000), "shuffle interleave=16", 2_000_000_000),
        (imposed(&vec![vec![100]; 5000], 500), "shuffle buffer_size=999 interleave=2000", 333_333),
        (imposed(&unequal, 700), "skip n=7; shuffle interleave=8", 3_000_000),
        (mixed, "take n=4000000; shuffle block_size=3 buffer_size=500 interleave=5", 1_234_567),
    ];
    let lines = cases.map(|(manifest, stages, start)| {
        let order = Order::new(&sequence(stages), &manifest, 7);
        let records = numbers(&order, 3, start..start + 6);
        let Identity { order, blocks, .. } = Identity::new(&order, &manifest);
        format!("{} {order} {records:?}\n", blocks.unwrap())
    });
    assert_eq!(lines.concat(), include_str!("../../fixtures/interleaved-orders.txt"));
}
