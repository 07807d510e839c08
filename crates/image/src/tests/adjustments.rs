use super::*;
use crate::Adjustment::{self, *};

fn adjusted(image: &Image, adjustment: Adjustment) -> Vec<u8> {
    let mut pixels = image.data.clone();
    Renderer::default().adjust(&mut pixels, image.size, image.channels, adjustment);
    pixels
}

/// Each with the hashes of torchvision's results on a grey and a colour image.
const GOLDEN: &[(Adjustment, u64, u64)] = &[
    (Brightness(0.6), 0xa8b8e8b861357cbe, 0xacaf07cae258b849),
    (Brightness(1.4), 0xb489e4d91c8d3c1a, 0x1fecbf1c8852c09d),
    (Contrast(0.55), 0x65f6eb68523a4986, 0x4ddbba544fea5834),
    (Contrast(1.9), 0x036d67532568eabc, 0xafa7ac06295f4cad),
    (Saturation(0.3), 0xdb453aae83cb379b, 0x0079ba0cb32bdb9a),
    (Saturation(1.7), 0xdb453aae83cb379b, 0x10d996194d88a437),
    (Hue(-0.1), 0xdb453aae83cb379b, 0xfb56029cb95fec7f),
    (Hue(0.37), 0xdb453aae83cb379b, 0x9a482c290c523cf7),
    (Sharpness(0.1), 0x1de4d47598f494ce, 0xe9a649ee1f529df9),
    (Sharpness(1.8), 0x28e1f772c26290ee, 0x64cd5a5ef4ca784f),
    (Posterize(3), 0x53be53b8b68872c7, 0x9e77a478a44aff4f),
    (Solarize(178.5), 0x630861cf477db55f, 0x299658c3a4680faa),
    (AutoContrast, 0x72ef31774426ab92, 0x5f1db65f709b8077),
    (Equalize, 0xc2a662137f621336, 0x3770385242fedeb5),
    (ShearX(0.09), 0xe3bb2766d9cdd1d2, 0xa02ca2edef98b925),
    (ShearX(-0.3), 0xfc6d8ada2b75f786, 0x7601fd72f6662c62),
    (ShearY(0.27), 0x0223dfc64e92b94a, 0x8bb0bc0fe76d0872),
    (ShearY(-0.1), 0xd2c80ae7f308185a, 0x5da3ddabc8e00519),
    (TranslateX(30), 0x3136937d4c476dce, 0x1972fad8c2d9ac78),
    (TranslateY(-17), 0x863a9ba076e9cfd8, 0x9e36f0c030745cf3),
    (Rotate(9.0), 0xddb993c2cfd3cb21, 0x26288c48193c24e7),
    (Rotate(-30.0), 0x861125f743f0514c, 0x29606073c659bab8),
    (Rotate(90.0), 0x75a5367bfbef2363, 0x1927d0065c02b2ae),
];

#[test]
fn adjustments_match_torchvision() {
    let [gray, color] = [1, 3].map(|channels| {
        let mut image = Random(9).image(size(75, 101), channels);
        // A narrowed range gives the histogram operations something to do.
        image.data.iter_mut().for_each(|value| *value = *value - *value / 4 + 20);
        image
    });
    for &(adjustment, gray_hash, color_hash) in GOLDEN {
        let run = || [&gray, &color].map(|image| hash(&adjusted(image, adjustment)));
        assert_eq!(run(), [gray_hash, color_hash], "{adjustment:?}");
        assert_eq!(crate::simd::portably(run), [gray_hash, color_hash], "portable {adjustment:?}");
    }
}

#[test]
fn neutral_parameters_change_nothing_at_any_size() {
    let mut random = Random(10);
    let neutral = [
        Brightness(1.0),
        Contrast(1.0),
        Saturation(1.0),
        Sharpness(1.0),
        Posterize(8),
        Solarize(256.0),
    ];
    let still =
        [ShearX(0.0), ShearY(0.0), TranslateX(0), TranslateY(0), Rotate(0.0), Rotate(-360.0)];
    for round in 0..100 {
        let size = random.size();
        let image = random.image(size, [1, 3][round % 2]);
        for adjustment in neutral.into_iter().chain(still) {
            assert!(adjusted(&image, adjustment) == image.data, "{adjustment:?} on {size:?}");
        }
    }
}

#[test]
fn a_flat_image_has_no_contrast_to_stretch() {
    let image = Image { data: [9, 99, 199].repeat(400), size: size(20, 20), channels: 3 };
    for adjustment in [AutoContrast, Equalize, Sharpness(2.0)] {
        assert_eq!(adjusted(&image, adjustment), image.data, "{adjustment:?}");
    }
}

#[test]
fn extreme_parameters_give_the_same_bytes_on_every_cpu() {
    let mut random = Random(11);
    let kinds =
        [Brightness, Contrast, Saturation, Hue, Sharpness, Solarize, ShearX, ShearY, Rotate];
    for value in [f32::NAN, f32::INFINITY, f32::MIN, f32::MAX, f32::MIN_POSITIVE, -3.0, 1e5] {
        for (index, kind) in kinds.into_iter().enumerate() {
            let size = random.size();
            let image = random.image(size, [3, 1][(index + size.width) % 2]);
            let run = || adjusted(&image, kind(value));
            assert!(run() == crate::simd::portably(run), "{:?}", kind(value));
        }
    }
    let image = random.image(size(5, 5), 3);
    for adjustment in
        [TranslateX(i32::MIN), TranslateY(i32::MAX), TranslateX(5), Posterize(0), Brightness(0.0)]
    {
        assert_eq!(adjusted(&image, adjustment), [0; 75], "{adjustment:?}");
    }
}
