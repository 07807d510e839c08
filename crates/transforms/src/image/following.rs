//! Checks that a stage moves boxes and masks as the one before it did. A forgotten keyword would
//! otherwise leave wrong boxes, which nothing else could notice.

use forebay_plan::{Error, Result, Shape, Stage, stages::Annotations};

use crate::scope::Scope;

pub(crate) fn check_following(before: &[Stage], moved: Annotations, scope: &Scope) -> Result<()> {
    // After these, a name may stand for something else.
    let keeps_fields = |stage: &&Stage| !matches!(stage, Stage::Map(_) | Stage::Rename(_));
    let mut earlier =
        before.iter().rev().take_while(keeps_fields).filter_map(|stage| stage.annotations());
    let image = moved.image;
    let was_frame_mask = |own: Annotations| {
        own.masks.iter().any(|mask| mask == image) && is_frame_mask(scope, own.image, image)
    };
    if earlier.clone().any(was_frame_mask) {
        return Err(Error::pipeline(format!(
            "{image:?} is a clip's mask, and alone would be taken for one image; name it in masks="
        )));
    }

    let Some(last) = earlier.find(|own| own.image == image) else { return Ok(()) };
    for field in last.boxes.iter().filter(|field| scope.names().any(|name| name == **field)) {
        if !moved.boxes.contains(field) {
            return Err(Error::pipeline(format!(
                "the boxes {field:?} have moved with {image:?} so far; name them in boxes= here \
                 too, or leave them out with select"
            )));
        }
        if moved.box_format != last.box_format {
            let format = format!("{:?}", last.box_format).to_lowercase();
            return Err(Error::pipeline(format!(
                "the boxes {field:?} have been {format:?} so far; pass box_format={format:?} here too"
            )));
        }
    }
    Ok(())
}

/// Whether `image` is a clip, and `mask` is `[frames, height, width]`.
pub(super) fn is_frame_mask(scope: &Scope, image: &str, mask: &str) -> bool {
    dims(scope, image).len() == 4
        && matches!(dims(scope, mask)[..], [_, _, last] if last != Some(1))
}

/// The dimensions of a field, or none if it is not known to be an array.
fn dims(scope: &Scope, field: &str) -> Vec<Option<usize>> {
    match scope.get(field).ok().flatten().map(|known| known.shape) {
        Some(Shape::Array(dims)) => dims,
        _ => Vec::new(),
    }
}
