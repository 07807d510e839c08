//! Views and mixtures, through the Rust API.

use forebay::{Pipeline, columns::Dense};
use futures::executor::block_on;

fn numbers(range: std::ops::Range<i64>) -> Pipeline {
    forebay::from_arrays([("x", Dense::copy_of(&Vec::from_iter(range)))])
}

fn epoch(pipeline: Pipeline) -> Vec<i64> {
    let batch = block_on(pipeline.batch(1000).get(0)).unwrap().unwrap();
    batch.values::<i64>("x").unwrap().to_vec()
}

#[test]
fn views_choose_records() {
    assert_eq!(epoch(numbers(0..10).filter("x % 3 = 1")), [1, 4, 7]);
    assert_eq!(epoch(numbers(0..5).sliding_window(2).with("stride", 2)), [0, 1, 2, 3]);
    let parts: Vec<_> = numbers(0..10).random_split(&[0.7, 0.3]).into_iter().map(epoch).collect();
    let mut all = parts.concat();
    all.sort_unstable();
    assert_eq!((parts[1].len(), all), (3, Vec::from_iter(0..10)));
}

#[test]
fn inputs_are_joined_mixed_balanced_and_bucketed() {
    let joined = || forebay::concat([numbers(5..6), numbers(5..6), numbers(5..6), numbers(0..1)]);
    assert_eq!(epoch(joined()), [5, 5, 5, 0]);
    assert_eq!(epoch(joined().balance("x")).iter().sum::<i64>(), 10);
    assert_eq!(epoch(joined().bucket("x").with("size", 2)), [0, 5, 5, 5]);
    let inputs = [("a", numbers(0..4)), ("b", numbers(10..20))];
    assert_eq!(epoch(forebay::mix(inputs, [("a", 2.0), ("b", 1.0)])), [0, 1, 10, 2, 3, 11]);
}
