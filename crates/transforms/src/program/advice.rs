//! What in a pipeline's stages is likely to cost time.

use forebay_plan::{Stage, human_bytes};

use super::Program;
use crate::stages::RANDOM;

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
        let mut after = self.pipeline.stages.iter().skip_while(|s| s.kind != "decode_image");
        let resize = after.find(|s| ["resize", "random_resized_crop"].contains(&&*s.kind))?;
        let size = resize.args.get("size")?;
        let sides = size.as_array().map_or(std::slice::from_ref(size), Vec::as_slice);
        let side = sides.iter().filter_map(|side| side.as_integer()).max()?.unsigned_abs();
        let fitting = side.saturating_pow(2).saturating_mul(OVERSIZE_BYTES_PER_PIXEL);
        (record_bytes > fitting.max(LARGE_PHOTO)).then(|| {
            format!(
                "records average {}, so the photos are probably far larger than the {side} pixels \
                 that {} leaves; shrink them once with `forebay pack --max-side {}`",
                human_bytes(record_bytes),
                resize.kind,
                2 * side
            )
        })
    }

    fn python(&self) -> Option<String> {
        let map = self.maps().find(|map| !map.batched)?;
        Some(format!(
            "map calls Python ({}) for every record; use built-in stages where they fit, or move \
             it after batch so that it is called once for each batch",
            map.function
        ))
    }

    fn cacheable(&self) -> Option<String> {
        let is_fixed = |(index, stage): &(usize, &Stage)| {
            stage.kind != "batch"
                && !RANDOM.contains(&&*stage.kind)
                && !self.maps().any(|map| map.stage() == *index && map.takes_rng)
        };
        let fixed = self.pipeline.stages.iter().enumerate().take_while(is_fixed);
        let is_costly = |stage: &Stage| ["resize", "center_crop", "map"].contains(&&*stage.kind);
        let (index, last) = fixed.filter(|(_, stage)| is_costly(stage)).last()?;
        let unless = if last.kind == "map" { ", unless the function is random" } else { "" };
        self.cache.is_none().then(|| {
            format!(
                "every epoch repeats the work up to {} (stage {}){unless}; add cache after it",
                last.kind,
                index + 1
            )
        })
    }
}
