//! The demo's data: photos from a folder, or generated ones, as TFRecord shards.

use std::{
    fs,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use forebay_plan::{Draws, Error, Result};

use forebay_formats::example::{self, BytesList, Int64List, Values};

use crate::failed;

const GENERATED: u64 = 128;
/// Enough to be realistic, and quick to copy.
const MOST_PHOTOS: usize = 2000;
const SHARDS: usize = 4;

/// The photos for the demo, each read or drawn when its turn comes.
pub(super) type Photos = Vec<Box<dyn Fn() -> Result<Vec<u8>>>>;

/// The JPEG and PNG files in a folder and its subfolders.
pub(super) fn find(folder: &Path) -> Result<Photos> {
    let unreadable = |path: &Path, error| {
        Error::data(format!("cannot read it: {error}")).in_file(path.to_string_lossy())
    };
    let (mut folders, mut found) = (vec![folder.to_owned()], Vec::<PathBuf>::new());
    while found.len() < MOST_PHOTOS
        && let Some(folder) = folders.pop()
    {
        for entry in fs::read_dir(&folder).map_err(|error| unreadable(&folder, error))?.flatten() {
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().to_lowercase());
            if name.starts_with('.') {
                continue;
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(path);
            } else if [".jpg", ".jpeg", ".png"].iter().any(|extension| name.ends_with(extension)) {
                found.push(path);
            }
        }
    }
    if found.is_empty() {
        let problem =
            "there is no JPEG or PNG file here; name a folder of photos, or none to generate some";
        return Err(Error::data(problem).in_file(folder.to_string_lossy()));
    }
    found.sort();
    let read = |path: PathBuf| {
        Box::new(move || fs::read(&path).map_err(|error| unreadable(&path, error))) as _
    };
    Ok(found.into_iter().take(MOST_PHOTOS).map(read).collect())
}

pub(super) fn generate() -> Photos {
    (0..GENERATED).map(|seed| Box::new(move || draw(seed)) as _).collect()
}

/// Waves of colour under some grain, which gives a JPEG of about a photo's size.
fn draw(seed: u64) -> Result<Vec<u8>> {
    let mut draws = Draws::new(seed);
    let (width, height) = (400 + draws.below(200), 300 + draws.below(150));
    let slopes = [(); 3].map(|()| (draws.below(200), draws.below(200), draws.below(384)));
    let mut pixels = Vec::new();
    for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))) {
        let grain = draws.below(48);
        let wave = |(across, down, phase): (u64, u64, u64)| {
            (((x * across + y * down) / 128 + phase) % 384).abs_diff(192)
        };
        pixels.extend(slopes.map(|slope| (wave(slope) + grain) as u8));
    }
    let mut jpeg = Vec::new();
    let encoder = jpeg_encoder::Encoder::new(&mut jpeg, 90);
    let encoded =
        encoder.encode(&pixels, width as u16, height as u16, jpeg_encoder::ColorType::Rgb);
    encoded.map(|()| jpeg).map_err(|error| failed("generate a photo", error))
}

/// Writes the photos as Examples with an `image` and a `label`, and returns the shards' paths.
pub(super) async fn write_shards(photos: &Photos, folder: &Path) -> Result<Vec<String>> {
    let unwritable = |error| failed("write the demo's shards", error);
    let mut paths = Vec::new();
    for shard in 0..SHARDS {
        let path = folder.join(format!("photos-{shard}.tfrecord"));
        let mut out = BufWriter::new(fs::File::create(&path).map_err(unwritable)?);
        for (label, photo) in (0..).zip(photos).skip(shard).step_by(SHARDS) {
            let image = ("image".into(), Values::Bytes(BytesList { value: vec![photo()?.into()] }));
            let label = ("label".into(), Values::Int64(Int64List { value: vec![label] }));
            forebay_formats::write::record(&mut out, &example::encode([image, label]))
                .map_err(unwritable)?;
            // Lets Ctrl-C in.
            tokio::task::yield_now().await;
        }
        out.flush().map_err(unwritable)?;
        paths.push(path.to_string_lossy().into_owned());
    }
    Ok(paths)
}
