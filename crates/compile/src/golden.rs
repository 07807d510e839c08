//! Pins the orders of combined inputs, at sizes where their default windows and pools matter.
//! `tests/test_composed_orders.py` pins those that take measuring.

use std::{collections::BTreeMap, sync::Arc};

use forebay_plan::{
    DType, Data, Field, File, Job, Manifest, Plan, Schema, Shard, Span, Summary, digest,
};

use crate::{JobPlan, KERNEL_VERSION, Selection};

/// Shards of `records` records of 1 kB, in `blocks` imposed blocks each.
fn data(shards: u64, records: u64, blocks: u64) -> Data {
    let shard = |number| {
        let file = File { url: format!("/data/{number}"), size: records, version: "1".into() };
        let blocks = (0..blocks).map(|_| records / blocks).collect();
        let summary = Summary { records, bytes: records * 1000, blocks, ..Summary::default() };
        Shard { file: file.into(), summary }
    };
    let schema = Schema::new(vec![Field::scalar("record", DType::Bytes)]);
    let shards = (0..shards).map(shard).collect();
    Arc::new(Manifest { shards, schema, ..Manifest::default() }).into()
}

/// Each row's input, epoch and position.
fn by_row(selections: Vec<Selection>) -> BTreeMap<u32, (usize, u64, u64)> {
    let mut all = BTreeMap::new();
    for Selection { input, epoch, positions, rows } in selections {
        for (index, position) in positions.into_iter().flatten().enumerate() {
            all.insert(
                rows.get(index).copied().unwrap_or(all.len() as u32),
                (input, epoch, position),
            );
        }
    }
    all
}

/// A digest of the records and the pools far into training, and the order's name.
fn order(source: &str, stages: &str) -> String {
    let is_mix = source.contains("mix");
    let input = |name: &str| {
        let name = if is_mix { format!("name = '{name}', ") } else { String::new() };
        format!("{{ {name}source = {{ kind = 'read_tfrecord', paths = 'a' }} }}")
    };
    let inputs = ["a", "b", "c"].map(input).join(", ");
    let text = format!("source = {{ {source} }}\ninput = [{inputs}]\nstage = [{stages}]");
    let data = vec![data(2000, 500_000, 0), data(30, 400_000, 4), data(3, 70_000, 0)];
    let plan = Plan::from_toml(&text).unwrap();
    let plan = JobPlan::new(
        Job { plan, data, seed: 7, kernel_version: KERNEL_VERSION, terms: Default::default() },
        1,
    )
    .unwrap();
    let mut seen = Vec::new();
    for (epoch, start) in [(0, 0), (3, plan.sampler.records() - 500)] {
        let records = plan.records(Span { epoch, start, end: start + 500 });
        // Buckets locate each position by itself, which has to give the same.
        let span = Span { epoch, start, end: start + 500 };
        let one_by_one = plan.select_at((span.start..span.end).map(|own| (epoch, own)), u64::MAX);
        assert_eq!(by_row(plan.select(span, u64::MAX)), by_row(one_by_one));
        seen.extend(records.iter().flat_map(|record| [record.input.into(), record.number]));
        if plan.sampler.buckets().is_some() {
            let pool = plan.pool_around(epoch, start);
            seen.extend([pool.start, pool.end]);
        }
    }
    format!("{} {} {}\n", digest(&seen), plan.sampler.records(), plan.identity().order)
}

#[test]
fn golden_combined_orders() {
    let shuffle = "{ kind = 'shuffle' }";
    let mix = |weights: &str| format!("kind = 'mix', weights = {weights}");
    let tenths = mix("{ a = 0.6, b = 0.3, c = 0.1 }");
    let orders = [
        order("kind = 'concat'", ""),
        order("kind = 'concat'", shuffle),
        order(&tenths, ""),
        order(&tenths, shuffle),
        order(&tenths, "{ kind = 'shuffle', interleave = 8 }"),
        order(&tenths, "{ kind = 'shuffle', buffer_size = 5000 }"),
        order(&tenths, "{ kind = 'shuffle' }, { kind = 'bucket', field = 'record' }"),
        order(&mix("{ a = 0.7071, b = 0.2919, c = 0.001 }"), shuffle),
        order(&mix("[[0, { a = 1, c = 1 }], [300, { a = 12, b = 5, c = 3 }]]"), shuffle),
    ];
    assert_eq!(orders.concat(), include_str!("../fixtures/combined-orders.txt"));
}
