mod oracle;
mod progressive;
mod reduced;
mod writer;

use std::array::from_fn;
use std::path::PathBuf;

use fastrand::Rng;
use jpeg_encoder::{ColorType, Encoder, SamplingFactor};

use crate::kernels::{Kernels, Portable};
use crate::{Decoder, Region};
use oracle::{Reference, check, decode, region_in};

/// `None` is grey.
const SAMPLINGS: [Option<SamplingFactor>; 5] = [
    None,
    Some(SamplingFactor::F_1_1),
    Some(SamplingFactor::F_2_1),
    Some(SamplingFactor::F_1_2),
    Some(SamplingFactor::F_2_2),
];

const CORNER: Region = Region { left: 0, top: 0, width: 1, height: 1 };

/// Encodes patches that are flat, smooth, noisy or saturated, which give blocks from empty to full.
fn encode(
    rng: &mut Rng,
    (width, height): (usize, usize),
    sampling: Option<SamplingFactor>,
    configure: impl FnOnce(&mut Encoder<&mut Vec<u8>>),
) -> Vec<u8> {
    let (channels, color) =
        if sampling.is_some() { (3, ColorType::Rgb) } else { (1, ColorType::Luma) };
    let kinds: [u8; 61] = from_fn(|_| rng.u8(..5));
    let pixels: Vec<u8> = (0..width * height * channels)
        .map(|index| {
            let (x, y, channel) =
                (index / channels % width, index / channels / width, index % channels);
            match kinds[(x / 19 + y / 13 * 7) % 61] {
                0 => 90 * channel as u8,
                1 => (x * (channel + 1) + 2 * y) as u8,
                2 => 100 + rng.u8(..24),
                3 => rng.u8(..),
                _ => 255 * rng.u8(..2),
            }
        })
        .collect();
    let mut jpeg = Vec::new();
    let mut encoder = Encoder::new(&mut jpeg, [1, 20, 60, 85, 95, 100][rng.usize(..6)]);
    encoder.set_sampling_factor(sampling.unwrap_or(SamplingFactor::F_1_1));
    configure(&mut encoder);
    encoder.encode(&pixels, width as u16, height as u16, color).unwrap();
    jpeg
}

/// Removes, inserts or changes a few bytes.
fn mutate(rng: &mut Rng, original: &[u8]) -> Vec<u8> {
    let mut jpeg = original.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..jpeg.len());
        match rng.u8(..8) {
            0 => _ = jpeg.remove(at),
            1 => jpeg.insert(at, [0, 0xff][rng.usize(..2)]),
            2..5 => jpeg[at] = rng.u8(..),
            _ => jpeg[at] ^= 1 << rng.u8(..8),
        }
    }
    jpeg
}

fn choice(rng: &mut Rng) -> [usize; 4] {
    from_fn(|_| rng.usize(..))
}

/// Compares the whole image and `crops` random regions with zune-jpeg.
fn assert_matches(decoder: &mut Decoder, rng: &mut Rng, jpeg: &[u8], crops: usize, name: &str) {
    let reference = Reference::new(jpeg);
    for index in 0..=crops {
        let region =
            if index == 0 { reference.whole } else { region_in(reference.whole, choice(rng)) };
        let expected = reference.crop(region);
        assert!(
            decode_on_all(decoder, jpeg, 1, region).expect(name) == expected,
            "{name}: {region:?} differs"
        );
    }
}

fn decode_on(
    kernels: impl Kernels,
    decoder: &mut Decoder,
    jpeg: &[u8],
    reduction: usize,
    region: Region,
) -> Option<Vec<u8>> {
    let mut rgbx = Vec::new();
    let mut keep = |row: &[u8]| rgbx.extend_from_slice(&row[..4 * region.width]);
    decoder.decode_with(kernels, jpeg, reduction, region, &mut keep).ok().map(|()| rgbx)
}

/// Decodes with every set of kernels that this CPU can run. They must agree.
fn decode_on_all(
    decoder: &mut Decoder,
    jpeg: &[u8],
    reduction: usize,
    region: Region,
) -> Option<Vec<u8>> {
    let portable = decode_on(Portable, decoder, jpeg, reduction, region);
    #[cfg(target_arch = "x86_64")]
    {
        if let Some(avx2) = crate::avx2::Avx2::detect() {
            assert!(decode_on(avx2, decoder, jpeg, reduction, region) == portable, "AVX2 differs");
        }
        if let Some(avx512) = crate::avx512::Avx512::detect() {
            assert!(
                decode_on(avx512, decoder, jpeg, reduction, region) == portable,
                "AVX-512 differs"
            );
        }
    }
    portable
}

#[test]
fn matches_the_library_over_sizes_samplings_qualities_and_restarts() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(1));
    for case in 0..800 {
        let sampling = SAMPLINGS[case % 5];
        let narrowest = if matches!(case % 5, 2 | 4) { 5 } else { 1 };
        let largest = if case % 31 == 0 { 400 } else { 70 };
        let size = (rng.usize(narrowest..largest), rng.usize(1..largest));
        let interval = [0, 0, 0, 1, 2, 7, 50, 400][rng.usize(..8)];
        let jpeg = encode(&mut rng, size, sampling, |encoder| {
            encoder.set_restart_interval(interval);
            // In colour, this encoder optimises its codes only with a scan for each component.
            encoder.set_optimized_huffman_tables(case % 10 == 0 && interval == 0);
        });
        assert_matches(&mut decoder, &mut rng, &jpeg, 4, &format!("case {case}"));
    }
}

#[test]
fn matches_the_library_whatever_the_huffman_codes() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(11));
    for case in 0..300 {
        let size = match case % 20 {
            0 => (rng.u16(2100..3000), rng.u16(1..50)),
            1 => (rng.u16(5..40), rng.u16(1000..3000)),
            2 | 3 => (rng.u16(300..500), rng.u16(300..500)),
            _ => (rng.u16(5..150), rng.u16(1..150)),
        };
        let interval = [0, 0, 0, 1, 9, 154, 309, 310, 700][rng.usize(..9)];
        let jpeg = writer::write(&mut rng, size, interval, 1);
        assert_matches(&mut decoder, &mut rng, &jpeg, 2, &format!("case {case}"));
    }
}

#[test]
fn extreme_coefficients_are_declined_or_match() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(12));
    let taken = (0..1000).filter(|_| {
        let step = rng.u16(..) >> rng.u8(..16);
        let jpeg = writer::write(&mut rng, (8, 8), 0, step);
        check(&mut decoder, &jpeg, choice(&mut rng))
    });
    assert!((200..800).contains(&taken.count()));
}

#[test]
fn a_bad_code_above_the_region_is_declined() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(13));
    let original = encode(&mut rng, (200, 200), SAMPLINGS[1], |encoder| encoder.set_quality(90));
    let last = Region { left: 199, top: 199, ..CORNER };
    assert!(decode(&mut decoder, &original, last).is_some());
    for _ in 0..200 {
        let (mut jpeg, at) = (original.clone(), rng.usize(1000..original.len() - 1000));
        // Whatever comes before, these hold 16 ones at the start of a symbol, and no code is that.
        jpeg[at..at + 12].copy_from_slice(&[0xff, 0].repeat(6));
        assert!(decode(&mut decoder, &jpeg, last).is_none());
    }
}

#[test]
fn every_edge_of_a_region_matches() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(2));
    for sampling in SAMPLINGS {
        let jpeg = encode(&mut rng, (36, 36), sampling, |_| {});
        let reference = Reference::new(&jpeg);
        for start in 0..36 {
            for length in 1..=36 - start {
                let region = Region { left: start, top: start, width: length, height: length };
                assert!(
                    decode(&mut decoder, &jpeg, region) == Some(reference.crop(region)),
                    "{sampling:?} {region:?}"
                );
            }
        }
    }
}

#[test]
fn matches_the_library_on_files_from_other_software() {
    let Some(root) = std::env::var_os("FOREBAY_TEST_DATA").map(PathBuf::from) else { return };
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(3));
    for entry in root.join("photos").read_dir().unwrap() {
        let path = entry.unwrap().path();
        assert_matches(
            &mut decoder,
            &mut rng,
            &std::fs::read(&path).unwrap(),
            1,
            &path.display().to_string(),
        );
    }
    let files = root.join("formats/jpeg").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let taken: Vec<_> = files
        .filter(|path| check(&mut decoder, &std::fs::read(path).unwrap(), choice(&mut rng)))
        .collect();
    for name in [
        "flower.png.im_q85_440",
        "grayscale_16x24_sampling2x2",
        "progressive-cat",
        "restarts",
        "testorig",
    ] {
        assert!(
            taken.iter().any(|path| path.ends_with(format!("{name}.jpg"))),
            "{name} was declined"
        );
    }
}

#[test]
fn a_truncated_file_is_declined_whatever_the_region() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(4));
    for interval in [0, 3] {
        let jpeg = encode(&mut rng, (40, 56), SAMPLINGS[4], |encoder| {
            encoder.set_restart_interval(interval)
        });
        assert!(decode(&mut decoder, &jpeg, CORNER).is_some());
        for length in 0..jpeg.len() {
            assert!(decode(&mut decoder, &jpeg[..length], CORNER).is_none(), "took {length} bytes");
        }
    }
}

#[test]
fn a_wrong_restart_marker_is_declined_whatever_the_region() {
    let mut jpeg = encode(&mut Rng::with_seed(5), (64, 64), SAMPLINGS[1], |encoder| {
        encoder.set_restart_interval(8)
    });
    let marker = jpeg.windows(2).rposition(|bytes| bytes == b"\xff\xd6").unwrap();
    for wrong in [0x00, 0xd5, 0xd9] {
        jpeg[marker + 1] = wrong;
        assert!(decode(&mut Decoder::default(), &jpeg, CORNER).is_none());
    }
}

#[test]
fn bytes_after_the_end_marker_are_ignored() {
    let mut rng = Rng::with_seed(6);
    let jpeg = encode(&mut rng, (30, 20), SAMPLINGS[4], |_| {}).repeat(2);
    assert_matches(&mut Decoder::default(), &mut rng, &jpeg, 2, "two images");
}

#[test]
fn other_kinds_of_jpeg_are_declined() {
    let mut rng = Rng::with_seed(7);
    let files = [
        encode(&mut rng, (32, 32), SAMPLINGS[1], |encoder| {
            encoder.set_optimized_huffman_tables(true)
        }),
        encode(&mut rng, (32, 32), Some(SamplingFactor::F_4_1), |_| {}),
        encode(&mut rng, (4, 32), SAMPLINGS[4], |_| {}),
    ];
    for jpeg in files {
        assert!(decode(&mut Decoder::default(), &jpeg, CORNER).is_none());
    }
}

#[test]
fn a_region_outside_the_image_is_declined() {
    let jpeg = encode(&mut Rng::with_seed(8), (20, 10), SAMPLINGS[1], |_| {});
    for (left, top, width, height) in
        [(0, 0, 0, 1), (0, 0, 1, 0), (20, 0, 1, 1), (0, 5, 1, 6), (1, 0, usize::MAX, 1)]
    {
        assert!(
            decode(&mut Decoder::default(), &jpeg, Region { left, top, width, height }).is_none()
        );
    }
}

#[test]
fn a_mutated_file_is_declined_or_matches() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(9));
    let mut taken = 0;
    for case in 0..200 {
        let side = if case % 7 == 0 { 160 } else { 40 };
        let (size, interval) = ((rng.usize(5..side), rng.usize(1..side)), [0, 0, 2][case % 3]);
        let original = encode(&mut rng, size, SAMPLINGS[case % 5], |encoder| {
            encoder.set_restart_interval(interval)
        });
        for _ in 0..100 {
            let jpeg = mutate(&mut rng, &original);
            taken += usize::from(check(&mut decoder, &jpeg, choice(&mut rng)));
        }
    }
    assert!((2000..18000).contains(&taken), "{taken} of 20000 were taken");
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::*;
    use crate::avx2::Avx2;
    use crate::avx512::Avx512;
    use crate::block::Block;
    use crate::kernels::PIXELS;

    #[test]
    fn the_inverse_dct_equals_the_portable_one_up_to_and_past_its_limit() {
        Avx2::detect().into_iter().for_each(check_inverse_dct);
        Avx512::detect().into_iter().for_each(check_inverse_dct);
    }

    fn check_inverse_dct(kernels: impl Kernels) {
        let mut rng = Rng::with_seed(10);
        let mut exact = 0;
        for _ in 0..50_000 {
            let (largest, sparsity, coarsest) =
                ((1 << rng.u8(1..11)) - 1, rng.u8(1..20), 0x7fff >> rng.u8(..15));
            let block = Block(from_fn(|_| {
                if rng.u8(..sparsity) == 0 { rng.i16(-largest..=largest) } else { 0 }
            }));
            let quantizer = Block(from_fn(|_| rng.i16(0..=coarsest)));
            let (expected, fits) = Portable.idct(&block, &quantizer);
            let (samples, also_fits) = kernels.idct(&block, &quantizer);
            assert!(fits == also_fits && (!fits || samples == expected), "{block:?} {quantizer:?}");
            exact += usize::from(fits);
        }
        assert!((10_000..40_000).contains(&exact));
    }

    #[test]
    fn colours_equal_the_portable_ones_for_all_chroma() {
        Avx2::detect().into_iter().for_each(check_colours);
        Avx512::detect().into_iter().for_each(check_colours);
    }

    fn check_colours(kernels: impl Kernels) {
        // Between them, these leave every offset unclamped once.
        let y = from_fn(|index| [0, 128, 255][index % 3]);
        for [cb, cr] in (0..=u16::MAX).map(u16::to_le_bytes) {
            let mut rgbx = [[0; 4 * PIXELS]; 2];
            Portable.to_rgbx(&y, &[cb; PIXELS], &[cr; PIXELS], &mut rgbx[0]);
            kernels.to_rgbx(&y, &[cb; PIXELS], &[cr; PIXELS], &mut rgbx[1]);
            assert_eq!(rgbx[0], rgbx[1], "cb {cb}, cr {cr}");
        }
    }
}
