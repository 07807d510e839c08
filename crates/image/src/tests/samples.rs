//! Real files from the folder that `FOREBAY_TEST_DATA` names, if it is set.

use std::path::PathBuf;

use super::*;

/// The hashes of the upright RGB, grey and RGBA pixels, combined by exclusive or.
const SAMPLES: &[(&str, u64)] = &[
    ("jpeg/16bit-qtables.jpg", 0x4801d4298197c5f2),
    ("jpeg/Landscape_3.jpg", 0xf688a6ed0ebc7e68),
    ("jpeg/Landscape_6.jpg", 0x3bf26fc13e199ef1),
    ("jpeg/flower.png.im_q85_440.jpg", 0xf7b5d3e38cb4c728),
    ("jpeg/flower.png.im_q85_luma_subsample.jpg", 0x1c16d1ff361de2ee),
    ("jpeg/flower.png.im_q85_rgb_subsample_blue.jpg", 0xc9ea79709a97e582),
    ("jpeg/flower_small.q85_420_non_interleaved.jpg", 0x005e393a6905b999),
    ("jpeg/grayscale_16x24_sampling2x2.jpg", 0xa04632844974fa13),
    ("jpeg/jpg-cmyk-1.jpg", 0xf4e7d00b189f1865),
    ("jpeg/jpg-gray.jpg", 0xd98eae57b2c0e252),
    ("jpeg/jpg-progressive.jpg", 0x58bfb088926da9b7),
    ("jpeg/jpg-size-1x1.jpg", 0x4a4b46624744c315),
    ("jpeg/mjpeg.jpg", 0x959bf6698a014cf3),
    ("jpeg/pil_sample_cmyk.jpg", 0x85c3fe5456d1e23a),
    ("jpeg/pillow-flower.jpg", 0x9d84d984b27781f0),
    ("jpeg/progressive-cat.jpg", 0xdd566d6d8cf1aa5b),
    ("jpeg/restarts.jpg", 0x4a9e983a42b29baf),
    ("jpeg/testorig.jpg", 0xe1d7880edb5e16b9),
    ("png/apng-ball.png", 0x2231118a31d0b4f8),
    ("png/basi0g02.png", 0x88c4c3e1928add25),
    ("png/basi0g04.png", 0x7fd4b28e38a3c625),
    ("png/basi0g08.png", 0x7b9359031a657185),
    ("png/basi2c16.png", 0x10ad367dac1aec89),
    ("png/basi3p01.png", 0xbbdccf8ebe5f2725),
    ("png/basi3p02.png", 0x6d32998c79133325),
    ("png/basi4a08.png", 0x87b66c1af814b08d),
    ("png/basi4a16.png", 0xfd86e416a00774f5),
    ("png/basi6a08.png", 0x2411ed07442ebe7d),
    ("png/basn0g01.png", 0x7720083cf44734a1),
    ("png/basn0g02.png", 0x88c4c3e1928add25),
    ("png/basn0g16.png", 0x144a43a59c9741d5),
    ("png/basn2c08.png", 0x103891f529c92e83),
    ("png/basn2c16.png", 0x10ad367dac1aec89),
    ("png/basn3p04.png", 0x3731c457f6ca1be5),
    ("png/basn3p08.png", 0xb173b2b8dd1f1d89),
    ("png/basn4a08.png", 0x87b66c1af814b08d),
    ("png/basn6a16.png", 0xdfe2b34659e8fb31),
    ("png/exif2c08.png", 0x9cabcf1b21d0c98a),
    ("png/g25n2c08.png", 0x168205c9d0d50104),
    ("png/oi9n2c16.png", 0x10ad367dac1aec89),
    ("png/s07i3p02.png", 0xb8d942e3f9d9eb02),
    ("png/s39i3p04.png", 0x1624e716e476f374),
    ("png/tbbn3p08.png", 0x5b31d979c8cff038),
    ("png/tbrn2c08.png", 0x3b50c773926f557e),
    ("png/tm3n3p02.png", 0x8e958d0239e4b325),
    ("webp/anim.webp", 0xd24523880e2b5abc),
    ("webp/blue-purple-pink.lossless.webp", 0xf2d2b0aa77357aa9),
    ("webp/blue-purple-pink.lossy.webp", 0x39ab8c8b807b5caa),
    ("webp/flower.webp", 0x8692b46a9bfcea49),
    ("webp/gopher-doc.1bpp.lossless.webp", 0xbfd41f8382c0996a),
    ("webp/yellow_rose.lossy-with-alpha.webp", 0x504eded0b05a4367),
    ("webp/yellow_rose.lossy.webp", 0xc8b5cb8e4fc4b0d7),
];

#[test]
fn real_files_decode_as_in_pillow() {
    let Some(folder) = std::env::var_os("FOREBAY_TEST_DATA").map(PathBuf::from) else { return };
    let (mut renderer, mut random) = (Renderer::default(), Random(8));
    for &(name, expected) in SAMPLES {
        let file = std::fs::read(folder.join("formats").join(name)).unwrap();
        let hashes = MODES.map(|mode| hash(&decode(&file, mode).unwrap().data));
        assert_eq!(hashes[0] ^ hashes[1] ^ hashes[2], expected, "{name}");
        let input = Input::Encoded(&file, options(Mode::Rgb));
        assert_fusion_is_exact(&mut renderer, &mut random, input);
        let half = Input::Encoded(&file[..file.len() / 2], options(Mode::Rgb));
        // The first frame of an animation may be whole.
        if name != "png/apng-ball.png" {
            assert!(render(&mut renderer, half, &[crop(0, 0, 1, 1)]).is_err(), "half of {name}");
        }
    }
}
