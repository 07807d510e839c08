//! A look at a pipeline, through the Rust API.

use forebay::{DType, Field, Number, columns::Dense};
use futures::executor::block_on;

#[test]
fn a_pipeline_shows_its_first_epoch_under_any_executor() {
    let rows = forebay::from_arrays([("x", Dense::copy_of(&[2_i64, 4, 4, 4, 5, 5, 7, 9]))]);
    let batches = rows.clone().batch(3);
    block_on(async {
        assert_eq!(batches.len().await.unwrap(), Some(3));
        assert_eq!(rows.clone().repeat(None).len().await.unwrap(), None);
        assert_eq!(batches.get(-1).await.unwrap().unwrap().values::<i64>("x").unwrap(), [7, 9]);
        assert_eq!(batches.get(3).await.unwrap(), None);

        let head = rows.head(2).await.unwrap();
        let values: Vec<_> = head.iter().map(|record| record.values::<i64>("x").unwrap()).collect();
        assert_eq!(values, [[2], [4]]);
        assert_eq!(batches.schema().await.unwrap().fields, [Field::scalar("x", DType::I64)]);

        let x = batches.describe().await.unwrap().remove(0);
        assert_eq!((x.count, x.min, x.max), (8, Some(Number::Int(2)), Some(Number::Int(9))));
        assert_eq!((x.mean, x.std), (Some(5.0), Some(2.0)));
    });
}
