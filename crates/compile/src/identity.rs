//! What gives a job's positions their meaning, as saved states name it.

use forebay_plan::{Identity, ListingMark, MixedInputs, digest};

use crate::JobPlan;

impl JobPlan {
    /// What gives its positions their meaning.
    pub fn identity(&self) -> Identity {
        // The jobs of release 0.1.0 had one source.
        let signed_fingerprint = match &self.job.data[..] {
            [only] => only.manifest.signed_fingerprint(),
            _ => None,
        };
        Identity {
            listing: ListingMark::of(&self.job),
            signed_fingerprint,
            ..self.identity_of_order()
        }
    }

    fn identity_of_order(&self) -> Identity {
        let (plan, records, seed) = (&self.job.plan, self.sampler.records(), self.job.seed);
        if self.sampler.has_one_order() {
            let input = &self.inputs[0];
            let Identity { fingerprint, order, blocks, .. } = input.identity(&input.order);
            let order = order + &plan.describe_buckets() + &input.branch.describe_assets();
            return Identity { blocks, ..Identity::described(fingerprint, records, seed, order) };
        }
        let fingerprints: Vec<_> =
            self.job.data.iter().map(|data| data.manifest.fingerprint()).collect();
        let of_input = |number: u32| {
            let input = &self.inputs[number as usize];
            let order = self.unhalved_order(number as usize);
            let view = input.view.describe(&input.branch.plan) + &input.branch.describe_assets();
            digest(&(&fingerprints[input.branch.number], view, Identity::of_order(&order)))
        };
        let mixed = plan.mix().and_then(|_| self.sampler.mixed_digests(of_input)).map(
            |(length, digests)| MixedInputs {
                length,
                digests,
                pool_len: self.sampler.buckets().map(|_| self.pool_len),
            },
        );
        // A state compares a mixture's inputs one by one, as they may change.
        let source = match (&mixed, plan.inputs()) {
            (Some(_), _) => "mix".to_owned(),
            (None, []) => format!("balance({})", self.sampler.digest(of_input)),
            (None, _) => format!("concat({})", self.sampler.digest(of_input)),
        };
        let order = format!("{source}{}{}", plan.describe_sequence(), plan.describe_buckets());
        let fingerprint = match &fingerprints[..] {
            [only] => only.clone(),
            all => digest(&all),
        };
        Identity { mixed, ..Identity::described(fingerprint, records, seed, order) }
    }
}
