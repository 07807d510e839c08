//! Decoding of files that other libraries write.

use jpeg_encoder::{ColorType, SamplingFactor};

use super::*;

/// Smooth enough to survive lossy compression.
fn gradient(size: Size, channels: usize) -> Image {
    let value = |index: usize| {
        let (y, x) = (index / channels / size.width, index / channels % size.width);
        [20 + 3 * x, 230 - 3 * y, 40 + x + 2 * y, 250 - x][index % channels] as u8
    };
    Image { data: (0..size.pixels() * channels).map(value).collect(), size, channels }
}

pub(super) fn jpeg(
    image: &Image,
    color: ColorType,
    configure: impl FnOnce(&mut jpeg_encoder::Encoder<&mut Vec<u8>>),
) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = jpeg_encoder::Encoder::new(&mut file, 95);
    configure(&mut encoder);
    encoder.encode(&image.data, image.size.width as u16, image.size.height as u16, color).unwrap();
    file
}

fn png(
    size: Size,
    data: &[u8],
    configure: impl FnOnce(&mut png::Encoder<&mut Vec<u8>>),
) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, size.width as u32, size.height as u32);
    configure(&mut encoder);
    encoder.write_header().unwrap().write_image_data(data).unwrap();
    file
}

pub(super) fn exif(orientation: u8) -> Vec<u8> {
    [b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0".as_slice(), &[orientation], &[0; 6]]
        .concat()
}

fn rgb_jpegs(image: &Image) -> Vec<Vec<u8>> {
    use SamplingFactor::*;
    let sampled = [F_1_1, F_2_1, F_1_2, F_2_2, F_4_1]
        .map(|factor| jpeg(image, ColorType::Rgb, |e| e.set_sampling_factor(factor)));
    let progressive = jpeg(image, ColorType::Rgb, |e| e.set_progressive(true));
    let restarts = jpeg(image, ColorType::Rgb, |e| e.set_restart_interval(3));
    let separate_scans = jpeg(image, ColorType::Rgb, |e| e.set_optimized_huffman_tables(true));
    sampled.into_iter().chain([progressive, restarts, separate_scans]).collect()
}

/// Noise in every kind of file, so that any misplaced pixel shows.
pub(super) fn noisy_files() -> Vec<Vec<u8>> {
    let mut random = Random(2);
    let [gray, rgb, four] = [1, 3, 4].map(|channels| random.image(size(53, 61), channels));
    let mut files = rgb_jpegs(&rgb);
    files.push(jpeg(&gray, ColorType::Luma, |_| {}));
    files.extend([ColorType::Cmyk, ColorType::CmykAsYcck].map(|color| jpeg(&four, color, |_| {})));
    files.extend(
        (2..=8)
            .map(|turn| jpeg(&rgb, ColorType::Rgb, |e| e.add_app_segment(1, exif(turn)).unwrap())),
    );
    files.push(png(gray.size, &gray.data, |e| e.set_color(png::ColorType::Grayscale)));
    files.push(png(four.size, &four.data, |e| e.set_color(png::ColorType::Rgba)));
    files.extend(super::formats::noisy_files());
    files
}

fn assert_close(actual: &Image, expected: &[u8]) {
    assert_eq!(actual.data.len(), expected.len());
    let total: usize =
        actual.data.iter().zip(expected).map(|(a, b)| usize::from(a.abs_diff(*b))).sum();
    assert!(total < 2 * expected.len(), "mean error {}", total as f64 / expected.len() as f64);
}

#[test]
fn jpegs_decode_to_what_was_encoded() {
    let [gray, rgb, cmyk] = [1, 3, 4].map(|channels| gradient(size(45, 59), channels));
    for file in rgb_jpegs(&rgb) {
        assert_close(&decode(&file, Mode::Rgb).unwrap(), &rgb.data);
        assert!(decode(&file, Mode::Rgba).unwrap().data.chunks(4).all(|pixel| pixel[3] == 255));
    }
    assert_close(&decode(&jpeg(&gray, ColorType::Luma, |_| {}), Mode::Gray).unwrap(), &gray.data);
    let on_paper = |ink: &[u8]| {
        [0, 1, 2].map(|i| (u32::from(255 - ink[i]) * u32::from(255 - ink[3]) / 255) as u8)
    };
    let printed: Vec<u8> = cmyk.data.chunks(4).flat_map(on_paper).collect();
    for color in [ColorType::Cmyk, ColorType::CmykAsYcck] {
        assert_close(&decode(&jpeg(&cmyk, color, |_| {}), Mode::Rgb).unwrap(), &printed);
    }
}

#[test]
fn pngs_convert_as_pillow_does() {
    let palette = png(size(1, 2), &[0b0001_0000], |e| {
        e.set_color(png::ColorType::Indexed);
        e.set_depth(png::BitDepth::Two);
        e.set_palette(vec![255, 0, 0, 10, 200, 30]);
        e.set_trns(vec![7]);
    });
    assert_eq!(decode(&palette, Mode::Rgba).unwrap().data, [255, 0, 0, 7, 10, 200, 30, 255]);
    assert_eq!(decode(&palette, Mode::Rgb).unwrap().data, [255, 0, 0, 10, 200, 30]);
    assert_eq!(decode(&palette, Mode::Gray).unwrap().data, [76, 124]);
    let deep = png(size(1, 1), &[0x12, 0xff, 0x80, 0], |e| {
        e.set_color(png::ColorType::GrayscaleAlpha);
        e.set_depth(png::BitDepth::Sixteen);
    });
    assert_eq!(decode(&deep, Mode::Rgba).unwrap().data, [0x12, 0x12, 0x12, 0x80]);
    assert_eq!(
        decode(&deep[..deep.len() - 12], Mode::Gray).unwrap().data,
        [0x12],
        "without the closing chunk"
    );
}

#[test]
fn every_orientation_is_applied_on_request() {
    let (height, width) = (10, 17);
    let source = Random(3).image(size(height, width), 3);
    for turn in 0..=9 {
        let file = jpeg(&source, ColorType::Rgb, |e| e.add_app_segment(1, exif(turn)).unwrap());
        let stored =
            render(&mut Renderer::default(), Input::Encoded(&file, DecodeOptions::default()), &[])
                .unwrap();
        let upright = decode(&file, Mode::Rgb).unwrap();
        assert_eq!(stored.size, source.size);
        for (y, x) in (0..height).flat_map(|y| (0..width).map(move |x| (y, x))) {
            let (up, back) = (height - 1 - y, width - 1 - x);
            let positions = [
                (y, x),
                (y, x),
                (y, back),
                (up, back),
                (up, x),
                (x, y),
                (x, up),
                (back, up),
                (back, y),
                (y, x),
            ];
            let (row, column) = positions[usize::from(turn)];
            assert_eq!(upright.pixel(row, column), stored.pixel(y, x), "orientation {turn}");
        }
    }
}

#[test]
fn fusing_steps_with_decoding_changes_no_byte() {
    let (mut renderer, mut random) = (Renderer::default(), Random(4));
    for file in noisy_files() {
        for round in 0..60 {
            assert_fusion_is_exact(
                &mut renderer,
                &mut random,
                Input::Encoded(&file, options(MODES[round % 3])),
            );
        }
    }
}

#[test]
fn a_truncated_image_is_an_error_whatever_the_crop() {
    let mut renderer = Renderer::default();
    for (index, file) in noisy_files().iter().enumerate() {
        for len in (12..file.len() - 20).step_by(file.len() / 40).chain([file.len() - 24]) {
            for step in [crop(0, 0, 1, 1), crop(-5, -5, 2, 2), Step::Flip] {
                let result = render(
                    &mut renderer,
                    Input::Encoded(&file[..len], options(Mode::Rgb)),
                    &[step],
                );
                let message = result.err().map(|error| error.to_string());
                assert!(
                    message.as_ref().is_some_and(|m| m.starts_with("truncated")),
                    "{index} at {len}: {message:?}"
                );
            }
        }
    }
}

#[test]
fn a_thumbnail_does_not_close_a_truncated_jpeg() {
    let image = Random(5).image(size(40, 40), 3);
    let thumbnail = jpeg(&gradient(size(8, 8), 3), ColorType::Rgb, |_| {});
    let file = jpeg(&image, ColorType::Rgb, |e| {
        e.add_app_segment(1, [exif(1), thumbnail].concat()).unwrap()
    });
    let run = |bytes| {
        render(
            &mut Renderer::default(),
            Input::Encoded(bytes, options(Mode::Rgb)),
            &[crop(0, 0, 1, 1)],
        )
    };
    assert!(run(&file).is_ok());
    assert_eq!(run(&file[..file.len() - 100]).unwrap_err().to_string(), "truncated jpeg image");
}

#[test]
fn harmless_stray_bytes_change_nothing() {
    let file =
        jpeg(&Random(6).image(size(40, 40), 3), ColorType::Rgb, |e| e.set_restart_interval(2));
    let before = |marker: u8| {
        let at = file.windows(2).position(|pair| pair == [0xff, marker]).unwrap();
        [&file[..at], &[0, 1, 2, 3, 4, 5, 0xff], &file[at..]].concat()
    };
    let clean = decode(&file, Mode::Rgb);
    for (index, untidy) in
        [before(0xdb), before(0xd1), before(0xd9), [&file[..], b"trailer"].concat()]
            .iter()
            .enumerate()
    {
        assert!(decode(untidy, Mode::Rgb) == clean, "case {index}");
    }
}

#[test]
fn damaged_files_never_panic() {
    let (mut renderer, mut random) = (Renderer::default(), Random(7));
    let mut refused = 0;
    for file in noisy_files() {
        for round in 0..150 {
            let mut damaged = file.clone();
            let span = if round % 2 == 0 { file.len().min(700) } else { file.len() };
            for _ in 0..=round % 3 {
                damaged[random.below(span)] = random.below(256) as u8;
            }
            let input = Input::Encoded(&damaged, options(MODES[round % 3]));
            if let Err(error) = render(&mut renderer, input, &[crop(3, 5, 30, 30)]) {
                assert_ne!(error.to_string(), crate::decode::DECODER_PANICKED);
                refused += 1;
            }
        }
    }
    assert!(refused > 100);
}

#[test]
fn headers_are_checked_before_any_allocation() {
    let message = |bytes: &[u8]| probe(bytes, DecodeOptions::default()).unwrap_err().to_string();
    assert_eq!(message(b""), "the image is empty (0 bytes)");
    assert!(message(b"Gone\n404").ends_with("it starts with \"Gone\\n404\""));
    let mut file = jpeg(&gradient(size(8, 8), 3), ColorType::Rgb, |_| {});
    let frame = file.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
    file[frame + 5..frame + 9].fill(0xf0);
    assert_eq!(
        message(&file),
        "an image of height 61680 and width 61680 is over the limit of 178956970 pixels"
    );
}
