//! WebP, GIF, BMP and TIFF.

use std::io::Cursor;

use tiff::encoder::colortype::{self, ColorType};
use tiff::encoder::{Compression, TiffEncoder, TiffValue};
use tiff::tags::Tag;

use super::*;

fn webp(image: &Image) -> Vec<u8> {
    let mut file = Vec::new();
    let (width, height) = (image.size.width as u32, image.size.height as u32);
    image_webp::WebPEncoder::new(&mut file)
        .encode(&image.data, width, height, image_webp::ColorType::Rgba8)
        .unwrap();
    file
}

/// A lossy file as libwebp writes it, with the loop filter and the segments chosen at random.
#[allow(unsafe_code)]
fn lossy_webp(image: &Image, random: &mut Random) -> Vec<u8> {
    use libwebp_sys::*;
    let mut config = WebPConfig::new().unwrap();
    config.quality = random.below(101) as f32;
    config.method = random.below(5) as i32;
    config.filter_type = random.below(2) as i32;
    config.filter_strength = random.below(101) as i32;
    config.filter_sharpness = random.below(8) as i32;
    config.segments = 1 + random.below(4) as i32;
    config.partitions = random.below(4) as i32;
    config.alpha_filtering = random.below(3) as i32;
    let mut picture = WebPPicture::new().unwrap();
    (picture.height, picture.width) = (image.size.height as i32, image.size.width as i32);
    let stride = picture.width * image.channels as i32;
    let import = if image.channels == 4 { WebPPictureImportRGBA } else { WebPPictureImportRGB };
    // SAFETY: the image has the picture's size, and the writer outlives the encoding.
    unsafe {
        let mut writer = std::mem::zeroed();
        WebPMemoryWriterInit(&mut writer);
        picture.writer = Some(WebPMemoryWrite);
        picture.custom_ptr = (&raw mut writer).cast();
        assert!(
            import(&mut picture, image.data.as_ptr(), stride) == 1
                && WebPEncode(&config, &mut picture) == 1
        );
        let file = std::slice::from_raw_parts(writer.mem, writer.size).to_vec();
        WebPPictureFree(&mut picture);
        WebPMemoryWriterClear(&mut writer);
        file
    }
}

fn gif(canvas: Size, palette: &[u8], frames: &[gif::Frame]) -> Vec<u8> {
    let mut encoder =
        gif::Encoder::new(Vec::new(), canvas.width as u16, canvas.height as u16, palette).unwrap();
    frames.iter().for_each(|frame| encoder.write_frame(frame).unwrap());
    encoder.into_inner().unwrap()
}

/// `tables` is the palette or the masks.
fn bmp(
    [width, height]: [i32; 2],
    bits: i32,
    compression: i32,
    tables: &[u8],
    data: &[u8],
) -> Vec<u8> {
    let offset = 54 + tables.len() as i32;
    let colors = if bits <= 8 { tables.len() as i32 / 4 } else { 0 };
    let fields = [
        offset + data.len() as i32,
        0,
        offset,
        40,
        width,
        height,
        bits << 16 | 1,
        compression,
        0,
        0,
        0,
        colors,
        0,
    ];
    [b"BM", fields.map(i32::to_le_bytes).as_flattened(), tables, data].concat()
}

fn tiff<C: ColorType>(size: Size, data: &[C::Inner], tags: &[(Tag, &[u16])]) -> Vec<u8>
where
    [C::Inner]: TiffValue,
{
    let mut file = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut file).unwrap().with_compression(Compression::Lzw);
    // Only `write_image` compresses, and only `new_image` takes tags.
    if tags.is_empty() {
        encoder.write_image::<C>(size.width as u32, size.height as u32, data).unwrap();
    } else {
        let mut page = encoder.new_image::<C>(size.width as u32, size.height as u32).unwrap();
        tags.iter().for_each(|&(tag, values)| page.encoder().write_tag(tag, values).unwrap());
        page.write_data(data).unwrap();
    }
    file.into_inner()
}

/// Noise in each of these formats.
pub(super) fn noisy_files() -> Vec<Vec<u8>> {
    let mut random = Random(12);
    let [gray, rgb, rgba] = [1, 3, 4].map(|channels| random.image(size(35, 44), channels));
    let runs: Vec<u8> = gray
        .data
        .chunks(44)
        .flat_map(|row| [&[0, 40], &row[..40], &[4, row[40], 0, 0]].concat())
        .collect();
    vec![
        webp(&rgba),
        lossy_webp(&rgb, &mut random),
        lossy_webp(&rgba, &mut random),
        gif(
            gray.size,
            &rgb.data[..768],
            &[gif::Frame::from_indexed_pixels(44, 35, gray.data.clone(), Some(3))],
        ),
        bmp([44, 35], 24, 0, &[], &rgb.data),
        bmp([44, 35], 8, 1, &rgba.data[..1024], &runs),
        tiff::<colortype::RGB8>(rgb.size, &rgb.data, &[]),
        tiff::<colortype::CMYK8>(rgba.size, &rgba.data, &[(Tag::Orientation, &[6])]),
    ]
}

fn pixels(file: &[u8], mode: Mode) -> Vec<u8> {
    decode(file, mode).unwrap().data
}

#[test]
fn lossless_webp_round_trips() {
    let image = Random(13).image(size(9, 14), 4);
    assert_eq!(decode(&webp(&image), Mode::Rgba).unwrap(), image);
}

#[test]
fn any_crop_of_a_lossy_webp_equals_what_image_webp_decodes() {
    let (mut renderer, mut random) = (Renderer::default(), Random(14));
    for case in 0..200 {
        // Enlarged noise has the soft edges that the loop filter acts on.
        let (coarse, full) = (random.size(), random.size());
        let noise = random.image(coarse, 3 + case % 2);
        let image = render(&mut renderer, noise.input(), &[Step::Resize(full, Filter::Bicubic)]);
        let file = lossy_webp(&image.unwrap(), &mut random);

        let mut library = image_webp::WebPDecoder::new(Cursor::new(&file)).unwrap();
        let mode = if library.has_alpha() { Mode::Rgba } else { Mode::Rgb };
        let mut data = vec![0; full.pixels() * mode.channels()];
        library.read_image(&mut data).unwrap();
        let expected = Image { data, size: full, channels: mode.channels() };
        assert!(decode(&file, mode).unwrap() == expected, "case {case}");
        for _ in 0..8 {
            let (top, left) = (random.below(full.height), random.below(full.width));
            let (height, width) =
                (1 + random.below(full.height - top), 1 + random.below(full.width - left));
            let steps = [crop(top as isize, left as isize, height, width)];
            let actual =
                render(&mut renderer, Input::Encoded(&file, options(mode)), &steps).unwrap();
            assert!(
                actual == render(&mut renderer, expected.input(), &steps).unwrap(),
                "case {case}: {steps:?}"
            );
        }
    }
}

#[test]
fn a_gif_is_its_first_frame_on_its_canvas() {
    let first =
        gif::Frame { left: 1, top: 1, ..gif::Frame::from_indexed_pixels(2, 1, [0, 1], Some(1)) };
    let second = gif::Frame::from_indexed_pixels(2, 2, [0; 4], None);
    let image =
        decode(&gif(size(2, 2), &[1, 2, 3, 4, 5, 6], &[first, second]), Mode::Rgba).unwrap();
    let (solid, clear) = ([1, 2, 3, 255], [4, 5, 6, 0]);
    assert_eq!(image.size, size(2, 3));
    assert_eq!(image.data, [clear, clear, clear, clear, solid, clear].as_flattened());
}

#[test]
fn bmps_of_every_depth_decode() {
    let grays: Vec<u8> = (0..4).flat_map(|index| [10 * index + 10; 4]).collect();
    let gray = |size, bits, compression, data: &[u8]| {
        pixels(&bmp(size, bits, compression, &grays, data), Mode::Gray)
    };
    assert_eq!(gray([2, 2], 1, 0, &[0x80, 0, 0, 0, 0x40, 0, 0, 0]), [10, 20, 20, 10]);
    assert_eq!(gray([3, -1], 4, 0, &[0x32, 0x90, 0, 0]), [40, 30, 0]);
    assert_eq!(
        gray([4, 2], 8, 1, &[0, 3, 1, 2, 3, 0, 1, 1, 0, 0, 0, 2, 1, 0, 2, 3, 0, 1]),
        [10, 40, 40, 10, 20, 30, 40, 20]
    );
    assert_eq!(gray([6, 1], 4, 2, &[3, 0x12, 0, 3, 0x30, 0x10, 0, 1]), [20, 30, 20, 40, 10, 20]);

    assert_eq!(
        pixels(&bmp([1, 2], 24, 0, &[], &[1, 2, 3, 0, 4, 5, 6, 0]), Mode::Rgb),
        [6, 5, 4, 3, 2, 1]
    );
    assert_eq!(pixels(&bmp([1, 1], 32, 0, &[], &[1, 2, 3, 0]), Mode::Rgba), [3, 2, 1, 255]);
    assert_eq!(pixels(&bmp([1, 1], 16, 0, &[], &[0x10, 0x7c, 0, 0]), Mode::Rgb), [255, 0, 131]);
    let masks = [0xf800, 0x7e0, 0x1f].map(u32::to_le_bytes);
    assert_eq!(
        pixels(&bmp([1, 1], 16, 3, masks.as_flattened(), &[0xe0, 7, 0, 0]), Mode::Rgb),
        [0, 255, 0]
    );
}

#[test]
fn tiffs_convert_as_pillow_does() {
    let (one, two) = (size(1, 1), size(1, 2));
    assert_eq!(
        pixels(&tiff::<colortype::RGB16>(one, &[0x1234, 0xffff, 0xff], &[]), Mode::Rgb),
        [0x12, 255, 0]
    );
    assert_eq!(
        pixels(&tiff::<colortype::Gray32Float>(two, &[7.9, 300.0], &[]), Mode::Gray),
        [7, 255]
    );
    assert_eq!(
        pixels(&tiff::<colortype::CMYK8>(one, &[255, 0, 100, 55], &[]), Mode::Rgb),
        [0, 200, 122]
    );
    let premultiplied =
        tiff::<colortype::RGBA8>(one, &[10, 20, 51, 51], &[(Tag::ExtraSamples, &[1])]);
    assert_eq!(pixels(&premultiplied, Mode::Rgba), [50, 100, 255, 51]);
    let colors: Vec<u16> = (0..768).map(|index| (index % 256 / 2 + index / 256) << 8).collect();
    let palette = tiff::<colortype::Gray8>(
        one,
        &[20],
        &[(Tag::PhotometricInterpretation, &[3]), (Tag::ColorMap, &colors)],
    );
    assert_eq!(pixels(&palette, Mode::Rgb), [10, 11, 12]);

    let turned = tiff::<colortype::Gray8>(two, &[1, 2], &[(Tag::Orientation, &[8])]);
    let unasked = DecodeOptions { mode: Mode::Gray, ..DecodeOptions::default() };
    let upright = render(&mut Renderer::default(), Input::Encoded(&turned, unasked), &[]).unwrap();
    assert_eq!((upright.size, upright.data), (size(2, 1), vec![2, 1]));
}
