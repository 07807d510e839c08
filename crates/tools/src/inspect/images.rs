//! The stages that make batches of a data set's photos, masks and depth maps.

use std::collections::{BTreeMap, HashSet};

use forebay_columns::{Column, Values};
use forebay_image::{Content, DecodeOptions, Size, content, decode_unchanged, probe};
use forebay_plan::{DType, Shape, StageCall, stages};

use super::sample::Sample;
use crate::source::{shape, stage};

const SIDE: usize = 224;
/// One image tells little about the sizes of the others.
const MIN_SAME_SIZE: usize = 8;
const EXTENSIONS: [&str; 9] = ["jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm"];
/// Parts of a field's name that show a mask.
const MASK_WORDS: [&str; 5] = ["mask", "seg", "label", "annot", "depth"];
/// A grey image with no more values than this is taken for a mask. A photo has hundreds.
const MAX_CLASSES: usize = 32;
/// How many of a field's images are decoded to see what they hold.
const DECODED_IMAGES: usize = 4;

/// A field that holds image files.
struct Images<'a> {
    name: String,
    files: Vec<&'a [u8]>,
    /// Those of the files that can be read.
    sizes: Vec<Size>,
}

pub(super) fn stages(sample: &Sample) -> Vec<StageCall> {
    let (mut calls, mut fields, mut coalesced) = (Vec::new(), Vec::new(), Vec::new());
    for (into, names) in alternatives(sample) {
        let Some(images) = Images::of(sample, &names, into) else { continue };
        let into = ("into", images.name.as_str().into());
        calls.push(stage(stages::Coalesce::KIND, [("fields", names.clone().into()), into]));
        coalesced.extend(names);
        fields.push(images);
    }
    for field in &sample.schema.fields {
        if !coalesced.contains(&field.name.as_str()) {
            fields.extend(Images::of(sample, &[&field.name], field.name.clone()));
        }
    }

    let (mut masks, photos): (Vec<_>, Vec<_>) =
        fields.iter().partition(|images| images.is_like_mask(fields.len() > 1));
    for photo in photos {
        let own: Vec<_> = masks.extract_if(.., |mask| mask.sizes == photo.sizes).collect();
        calls.push(stage(stages::DecodeImage::KIND, [photo.argument()]));
        calls.extend(own.iter().map(|mask| mask.decode_unchanged()));
        for mut call in photo.to_one_size(sample.is_all) {
            if !own.is_empty() {
                let names: Vec<_> = own.iter().map(|mask| mask.name.as_str()).collect();
                call.args.insert("masks".to_owned(), names.into());
            }
            calls.push(call);
        }
    }
    // With no photo to follow, values cannot be resized without blending them.
    for mask in masks {
        let Size { height, width } = mask.sizes[0];
        let size = ("size", shape(&[height.min(SIDE), width.min(SIDE)]));
        calls.extend([
            mask.decode_unchanged(),
            stage(stages::CenterCrop::KIND, [mask.argument(), size]),
        ]);
    }
    calls
}

/// The groups of fields that differ only in an image's extension, as `jpg` and `png` do in a tar,
/// each with the name for the whole group.
fn alternatives(sample: &Sample) -> BTreeMap<String, Vec<&str>> {
    let mut groups = BTreeMap::<String, Vec<&str>>::new();
    for field in &sample.schema.fields {
        let (stem, extension) = field.name.rsplit_once('.').unwrap_or(("image", &field.name));
        if EXTENSIONS.contains(&extension) && sample.schema.field(stem).is_err() {
            groups.entry(stem.to_owned()).or_default().push(&field.name);
        }
    }
    groups.retain(|_, names| names.len() > 1);
    groups
}

impl<'a> Images<'a> {
    /// The images in some fields, if each record has exactly one of those.
    fn of(sample: &'a Sample, fields: &[&str], name: String) -> Option<Self> {
        let holds_files = |name: &str| {
            let field = sample.schema.field(name);
            field.is_ok_and(|field| field.dtype == DType::Bytes && field.shape == Shape::SCALAR)
        };
        let columns =
            fields.iter().map(|name| sample.table.get(name).filter(|_| holds_files(name)));
        let columns: Vec<&Column> = columns.collect::<Option<_>>()?;
        let mut files = Vec::new();
        for row in 0..sample.table.rows {
            let present: Vec<_> = columns.iter().filter(|column| !column.is_null(row)).collect();
            let [Column { values: Values::Strings(strings), .. }] = present[..] else {
                return None;
            };
            files.push(strings.views.get(row));
        }
        let sizes: Vec<_> =
            files.iter().filter_map(|file| probe(file, DecodeOptions::default()).ok()).collect();
        // A few bad files do not make it something else.
        (2 * sizes.len() > files.len()).then_some(Self { name, files, sizes })
    }

    /// Whether its values are classes or measurements. Few colours show that only beside other
    /// images, since drawings and scans have few too.
    fn is_like_mask(&self, has_company: bool) -> bool {
        let (mut forms, mut values) = (Vec::new(), HashSet::new());
        for file in self.files.iter().take(DECODED_IMAGES) {
            let Ok(image) = decode_unchanged(file, false) else { return false };
            forms.push((image.sample, image.channels));
            values.extend(image.data.chunk_by(|a, b| a == b).map(|run| run[0]));
        }
        let all_hold = |wanted| self.files.iter().all(|file| content(file) == wanted);
        let name = self.name.to_ascii_lowercase();
        let is_named = MASK_WORDS.iter().any(|word| name.contains(word));
        let has_few_values =
            all_hold(Content::Indices) || (forms[0].1 == 1 && values.len() <= MAX_CLASSES);
        // Unchanged, images of different forms would not fit into one batch.
        forms.iter().all(|form| *form == forms[0])
            && (all_hold(Content::Measurements) || (has_company && (is_named || has_few_values)))
    }

    fn argument(&self) -> (&'static str, toml::Value) {
        ("field", self.name.as_str().into())
    }

    fn decode_unchanged(&self) -> StageCall {
        stage(stages::DecodeImage::KIND, [self.argument(), ("mode", "unchanged".into())])
    }

    /// The stages that give every image the same size. `is_all` says that there are no others.
    fn to_one_size(&self, is_all: bool) -> Vec<StageCall> {
        let Size { height, width } = self.sizes[0];
        let is_uniform = self.sizes.iter().all(|size| *size == self.sizes[0])
            && (is_all || self.sizes.len() >= MIN_SAME_SIZE);
        if is_uniform && height.max(width) <= SIDE {
            let size = ("size", shape(&[height, width]));
            return vec![stage(stages::Resize::KIND, [self.argument(), size])];
        }
        let call = |kind| stage(kind, [self.argument(), ("size", (SIDE as i64).into())]);
        vec![call(stages::Resize::KIND), call(stages::CenterCrop::KIND)]
    }
}
