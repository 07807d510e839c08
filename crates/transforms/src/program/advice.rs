//! What in a pipeline's stages is likely to cost time.

use forebay_plan::{Stage, human_bytes};

use super::Program;

/// A JPEG takes under a byte for each pixel, so records this much larger than the images made of
/// them hold about ten times the pixels or more.
const OVERSIZE_BYTES_PER_PIXEL: u64 = 8;
/// Smaller photos decode quickly whatever they are shrunk to.
const LARGE_PHOTO: u64 = 64 << 10;

impl Program {
    /// Changes that may make it faster on records of this size, a sentence each.
    pub fn advice(&self, record_bytes: u64) -> Vec<String> {
        let advice = [self.oversize(record_bytes), self.python(), self.cacheable()];
        advice.into_iter().flatten().collect()
    }

    fn oversize(&self, record_bytes: u64) -> Option<String> {
        let stages = self.plan.stages().iter();
        let mut decoded = stages.skip_while(|stage| !matches!(stage, Stage::DecodeImage(_)));
        let (resize, side) =
            decoded.find_map(|stage| Some((stage, stage.resized_side()? as u64)))?;
        let fitting = side.saturating_pow(2).saturating_mul(OVERSIZE_BYTES_PER_PIXEL);
        (record_bytes > fitting.max(LARGE_PHOTO)).then(|| {
            format!(
                "records average {}, so the photos are probably far larger than the {side} pixels \
                 that {} leaves; shrink them once with `forebay pack --max-side {}`",
                human_bytes(record_bytes),
                resize.kind(),
                2 * side
            )
        })
    }

    fn python(&self) -> Option<String> {
        let map = self.maps().find(|map| !map.batched && !map.is_dataset())?;
        Some(format!(
            "map calls Python ({}) for every record; use built-in stages where they fit, or move \
             it after batch so that it is called once for each batch",
            map.function
        ))
    }

    fn cacheable(&self) -> Option<String> {
        let stages = self.plan.stages().iter();
        let repeated =
            stages.take_while(|stage| !stage.is_random() && !matches!(stage, Stage::Batch(_)));
        let (index, last) =
            repeated.enumerate().filter(|(_, stage)| stage.is_worth_caching()).last()?;
        let unless = if last.function().is_some() { ", unless the function is random" } else { "" };
        self.plan.cache().is_none().then(|| {
            format!(
                "every epoch repeats the work up to {} (stage {}){unless}; add cache after it",
                last.kind(),
                self.plan.place(index).number + 1
            )
        })
    }
}
