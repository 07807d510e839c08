//! Reads exactly the records that a part needs.

use std::sync::Arc;

use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_plan::{RecordId, Result};
use futures::{FutureExt, future::BoxFuture};

use super::RecordSource;
use crate::{blocks::BlockReader, picks::Picks, stages::Fetched, task::TaskContext};

pub(crate) struct Direct {
    input: Arc<InputPlan>,
    reader: Arc<dyn BlockReader>,
}

impl Direct {
    pub fn new(input: Arc<InputPlan>, reader: Arc<dyn BlockReader>) -> Self {
        Self { input, reader }
    }

    pub(super) async fn read(&self, records: &[RecordId], task: &TaskContext) -> Result<Rows> {
        let blocks = self.input.order.blocks_of(records);
        task.begin_read(self.reader.read_size(&blocks, task).await?).await;
        self.reader.read(&blocks, task).await
    }
}

impl RecordSource for Direct {
    fn fetch<'a>(&'a self, picks: Picks, task: &'a TaskContext) -> BoxFuture<'a, Result<Fetched>> {
        async move {
            let rows = self.read(&picks.records, task).await?;
            Ok(Fetched::new(rows, picks.records))
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use forebay_plan::Block;

    use super::*;
    use crate::testing::{FakeReader, Harness, plan};

    #[test]
    fn neighbours_in_a_shard_are_one_block() {
        let plan = plan("", &[10, 10], false);
        let (input, harness) = (&plan.inputs[0], Harness::new(1 << 20));
        let reader = FakeReader::new(input);
        harness.fetch(&Direct::new(Arc::clone(input), reader.clone()), input, 7..12).unwrap();
        let blocks = [Block { shard: 0, records: 7..10 }, Block { shard: 1, records: 0..2 }];
        assert_eq!(*reader.reads.lock(), blocks);
    }
}
