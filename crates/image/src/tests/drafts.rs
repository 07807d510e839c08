//! JPEG at reduced scale.

use jpeg_encoder::{ColorType, SamplingFactor};

use super::decoding::{exif, jpeg, noisy_files};
use super::*;

const DRAFT: DecodeOptions =
    DecodeOptions { mode: Mode::Rgb, apply_exif_orientation: true, draft: true };

fn in_full(file: &[u8], steps: &[Step]) -> Result<Image, ImageError> {
    render(&mut Renderer::default(), Input::Encoded(file, options(Mode::Rgb)), steps)
}

fn drafted(file: &[u8], steps: &[Step]) -> Result<Image, ImageError> {
    render(&mut Renderer::default(), Input::Encoded(file, DRAFT), steps)
}

#[test]
fn a_draft_is_aligned_with_the_full_image_whatever_the_crop_flip_and_orientation() {
    // One level a pixel each way, so the mean error in a channel is the shift in pixels.
    let stored = size(243, 251);
    let data = (0..stored.pixels()).flat_map(|at| [(at / 251) as u8, (at % 251) as u8, 128]);
    let ramps = Image { data: data.collect(), size: stored, channels: 3 };
    let (mut random, mut changed) = (Random(21), 0);
    for turn in 1..=8 {
        let file = jpeg(&ramps, ColorType::Rgb, |encoder| {
            encoder.set_sampling_factor(SamplingFactor::F_1_1);
            encoder.set_progressive(turn % 2 == 0);
            encoder.add_app_segment(1, exif(turn)).unwrap();
        });
        for round in 0..18 {
            let (top, left) = (random.below(40) as isize, random.below(40) as isize);
            let side = [20, 40, 80][round % 3];
            let mut steps = vec![crop(top, left, 170 + random.below(30), 170 + random.below(30))];
            steps.extend((round % 2 == 0).then_some(Step::Flip));
            steps.push(Step::Resize(size(side, side), FILTERS[[0, 2, 3][round / 6]]));
            let (full, draft) = (in_full(&file, &steps).unwrap(), drafted(&file, &steps).unwrap());
            for channel in 0..2 {
                let pairs = draft.data.iter().zip(&full.data).skip(channel).step_by(3);
                let errors = pairs.map(|(&a, &b)| f64::from(a) - f64::from(b));
                let shift = errors.clone().sum::<f64>() / full.size.pixels() as f64;
                let worst = errors.map(f64::abs).fold(0.0, f64::max);
                assert!(shift.abs() < 0.7 && worst <= 5.0, "{turn} {steps:?}: {shift} {worst}");
            }
            changed += usize::from(draft != full);
        }
    }
    assert_eq!(changed, 8 * 18);
}

#[test]
fn drafts_are_the_same_on_every_cpu() {
    let image = Random(22).image(size(131, 150), 3);
    let file = jpeg(&image, ColorType::Rgb, |e| e.set_sampling_factor(SamplingFactor::F_2_2));
    let hashes = [50, 25, 12].map(|side| {
        let steps = [crop(3, 5, 121, 139), Step::Resize(size(side, side), Filter::Bilinear)];
        let draft = drafted(&file, &steps).unwrap();
        assert!(crate::simd::portably(|| drafted(&file, &steps)).unwrap() == draft);
        hash(&draft.data)
    });
    // These are Forebay's own pixels, not Pillow's.
    assert_eq!(hashes, [0x38757d9f704621c7, 0x3023550da8d41ef6, 0x6678adcf7621d3c0]);
}

#[test]
fn a_draft_changes_nothing_unless_a_common_jpeg_is_shrunk_to_half() {
    let shrink = |height, width| Step::Resize(size(height, width), Filter::Bilinear);
    for file in noisy_files() {
        for steps in [
            &[][..],
            &[crop(1, 2, 9, 9)],
            &[shrink(5, 31)],
            &[Step::Resize(size(5, 5), Filter::Nearest)],
            &[crop(-1, 0, 30, 30), shrink(5, 5)],
        ] {
            assert!(drafted(&file, steps).unwrap() == in_full(&file, steps).unwrap(), "{steps:?}");
        }
    }
    let cmyk = jpeg(&Random(23).image(size(40, 40), 4), ColorType::Cmyk, |_| {});
    for file in super::formats::noisy_files().into_iter().chain([cmyk]) {
        let steps = [shrink(4, 4)];
        assert!(drafted(&file, &steps).unwrap() == in_full(&file, &steps).unwrap());
    }
}

#[test]
fn a_truncated_jpeg_is_an_error_as_a_draft() {
    let steps = [crop(0, 0, 16, 16), Step::Resize(size(2, 2), Filter::Bilinear)];
    for progressive in [false, true] {
        let image = Random(24).image(size(64, 64), 3);
        let file = jpeg(&image, ColorType::Rgb, |e| e.set_progressive(progressive));
        let error = drafted(&file[..file.len() - 100], &steps).unwrap_err();
        assert!(error.to_string().starts_with("truncated"), "{error}");
    }
}
