//! `hash`: replaces each string or integer with its bucket, as TensorFlow's `to_hash_bucket_fast` does.

use forebay_plan::{Result, stages};

use crate::{
    args::ensure,
    ids::{self, Ids},
    op::Op,
    scope::Scope,
};

pub(super) fn plan(stage: stages::Hash, scope: &mut Scope) -> Result<Op> {
    ensure(stage.buckets > 0, "buckets must be at least 1")?;
    ids::plan(scope, stage.field, Buckets(stage.buckets))
}

struct Buckets(u64);

impl Ids for Buckets {
    #[inline]
    fn id(&self, text: &[u8]) -> Result<i64, String> {
        Ok((farmhash2::fingerprint64(text) % self.0) as i64)
    }
}
