//! Decoding at reduced scale.

use super::*;

fn decode_reduced(jpeg: &[u8], reduction: usize, region: Region) -> Vec<u8> {
    decode_on_all(&mut Decoder::default(), jpeg, reduction, region).unwrap()
}

fn whole(width: usize, height: usize, reduction: usize) -> Region {
    Region { width: width.div_ceil(reduction), height: height.div_ceil(reduction), ..CORNER }
}

#[test]
fn a_reduced_sample_is_the_mean_of_those_it_stands_for() {
    let mut rng = Rng::with_seed(30);
    let pixels: Vec<u8> = (0..64 * 64).map(|at| at as u8 % 64 * 2 + rng.u8(40..80)).collect();
    let mut jpeg = Vec::new();
    Encoder::new(&mut jpeg, 90).encode(&pixels, 64, 64, ColorType::Luma).unwrap();
    let reference = Reference::new(&jpeg);
    for reduction in [2, 4, 8] {
        let small = whole(64, 64, reduction);
        for (at, pixel) in decode_reduced(&jpeg, reduction, small).chunks(4).enumerate() {
            let (left, top) = (at % small.width * reduction, at / small.width * reduction);
            let square = reference.crop(Region { left, top, width: reduction, height: reduction });
            let sum: f64 = square.iter().step_by(4).map(|&grey| f64::from(grey)).sum();
            let error = sum / (reduction * reduction) as f64 - f64::from(pixel[0]);
            // An eighth comes from the DC coefficient, before the samples are rounded.
            assert!(
                error.abs() <= if reduction == 8 { 0.75 } else { 0.5 },
                "1/{reduction}: {error}"
            );
        }
    }
}

#[test]
fn reduced_crops_equal_the_whole_in_sequential_and_progressive_files() {
    let mut rng = Rng::with_seed(31);
    for case in 0..60 {
        let (width, height, seed) = (rng.usize(5..120), rng.usize(1..120), rng.u64(..));
        let files = [false, true].map(|progressive| {
            encode(&mut Rng::with_seed(seed), (width, height), SAMPLINGS[case % 5], |encoder| {
                encoder.set_progressive(progressive);
                encoder.set_restart_interval([0, 0, 0, 3][case % 4]);
            })
        });
        let reduction = [2, 4, 8][case % 3];
        let all = whole(width, height, reduction);
        let (expected, region) =
            (decode_reduced(&files[0], reduction, all), region_in(all, choice(&mut rng)));
        let rows = expected.chunks(4 * all.width).skip(region.top).take(region.height);
        let expected: Vec<u8> =
            rows.flat_map(|row| &row[4 * region.left..][..4 * region.width]).copied().collect();
        for jpeg in files {
            assert!(decode_reduced(&jpeg, reduction, region) == expected, "case {case}");
        }
    }
}
