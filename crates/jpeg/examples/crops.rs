//! Prints the CPU time per photo of decoding random resized crops from a folder of JPEG files.
//!
//! `cargo run --release -p forebay-jpeg --features bench --example crops -- FOLDER [ROUNDS]`

use std::error::Error;
use std::hint::black_box;

use forebay_jpeg::{Decoder, Region};
use zune_jpeg::zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions};
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

/// Crops drawn for each photo.
const CROPS: usize = 4;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().ok_or("name a folder of JPEG files")?;
    let rounds = arguments.next().map_or(Ok(3), |rounds| rounds.parse())?;
    let mut paths = std::fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    let photos = paths.iter().map(std::fs::read).collect::<Result<Vec<_>, _>>()?;

    let mut rng = fastrand::Rng::with_seed(0);
    let mut cases = Vec::new();
    for photo in photos.iter().cycle().take(CROPS * photos.len()) {
        let mut library = library(photo);
        library.decode_headers()?;
        let (width, height) = library.dimensions().ok_or("a photo has no size")?;
        cases.push((&photo[..], random_resized_crop(&mut rng, width, height)));
    }

    let (mut decoder, mut pixels) = (Decoder::default(), Vec::new());
    let declined = cases
        .iter()
        .filter(|&&(photo, crop)| decoder.decode_rows(photo, crop, &mut |_| {}).is_err())
        .count();
    let mut best = [f64::INFINITY; 3];
    for _ in 0..rounds {
        let library = time(&cases, |photo, crop| decode_with_library(photo, crop, &mut pixels))?;
        let ours = time(&cases, |photo, crop| {
            match decoder.decode_rows(photo, crop, &mut |row| _ = black_box(row)) {
                Ok(()) => Ok(()),
                Err(_) => decode_with_library(photo, crop, &mut pixels),
            }
        })?;
        let walk = time(&cases, |photo, crop| {
            _ = black_box(decoder.walk(photo, crop));
            Ok(())
        })?;
        best = [best[0].min(library), best[1].min(ours), best[2].min(walk)];
    }
    println!(
        "{} photos, {} crops, {declined} declined and left to zune-jpeg",
        photos.len(),
        cases.len()
    );
    for (name, micros) in
        ["zune-jpeg to the crop's last row", "forebay-jpeg", "entropy walk alone"].iter().zip(best)
    {
        println!("{name:<33}{micros:8.1} µs {:4.0}%", 100.0 * micros / best[0]);
    }
    Ok(())
}

/// Draws a crop as torchvision does: 8% to 100% of the area, at an aspect ratio from 3/4 to 4/3.
fn random_resized_crop(rng: &mut fastrand::Rng, columns: usize, rows: usize) -> Region {
    for _ in 0..10 {
        let area = (columns * rows) as f64 * (0.08 + 0.92 * rng.f64());
        let ratio = (4.0_f64 / 3.0).powf(2.0 * rng.f64() - 1.0);
        let (width, height) =
            ((area * ratio).sqrt().round() as usize, (area / ratio).sqrt().round() as usize);
        if (1..=columns).contains(&width) && (1..=rows).contains(&height) {
            return Region {
                left: rng.usize(..=columns - width),
                top: rng.usize(..=rows - height),
                width,
                height,
            };
        }
    }
    let (width, height) = (columns.min(rows * 4 / 3), rows.min(columns * 4 / 3));
    Region { left: (columns - width) / 2, top: (rows - height) / 2, width, height }
}

fn library(photo: &[u8]) -> JpegDecoder<ZCursor<&[u8]>> {
    let options = DecoderOptions::default().jpeg_set_out_colorspace(ColorSpace::RGBA);
    JpegDecoder::new_with_options(ZCursor::new(photo), options)
}

fn decode_with_library(
    photo: &[u8],
    crop: Region,
    pixels: &mut Vec<u8>,
) -> Result<(), Box<dyn Error>> {
    let mut library = library(photo);
    let mut rows = library.scanline_output();
    rows.start()?;
    let stride = rows.output_row_bytes().ok_or("a photo has no size")?;
    pixels.resize(32 * stride, 0);
    while rows.output_scanline() < crop.top + crop.height {
        let ScanlineReadStatus::RowsProcessed { .. } = rows.read_scanlines(pixels, stride)? else {
            return Err("a photo is truncated".into());
        };
    }
    Ok(())
}

/// The mean microseconds of this thread's CPU time that `work` takes.
fn time(
    cases: &[(&[u8], Region)],
    mut work: impl FnMut(&[u8], Region) -> Result<(), Box<dyn Error>>,
) -> Result<f64, Box<dyn Error>> {
    let start = thread_micros();
    for &(photo, crop) in cases {
        work(photo, crop)?;
    }
    Ok((thread_micros() - start) / cases.len() as f64)
}

fn thread_micros() -> f64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    now.tv_sec as f64 * 1e6 + now.tv_nsec as f64 / 1e3
}
