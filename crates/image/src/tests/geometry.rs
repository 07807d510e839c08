use super::*;

#[test]
fn fusing_steps_changes_no_byte() {
    let (mut renderer, mut random) = (Renderer::default(), Random(1));
    for round in 0..12_000 {
        let size = random.size();
        let image = random.image(size, [3, 1, 4, 3, 2, 5, 8][round % 7]);
        assert_fusion_is_exact(&mut renderer, &mut random, image.input());
    }
}

#[test]
fn crops_pad_with_zeros_and_flips_mirror() {
    let mut renderer = Renderer::default();
    let image = Image { data: vec![1, 2, 3, 4, 5, 6], size: size(2, 3), channels: 1 };
    let mut run = |steps: &[Step]| render(&mut renderer, image.input(), steps).unwrap().data;
    assert_eq!(run(&[Step::Flip]), [3, 2, 1, 6, 5, 4]);
    assert_eq!(run(&[crop(-1, 1, 2, 3)]), [0, 0, 0, 2, 3, 0]);
    assert_eq!(run(&[crop(1, -1, 1, 3), Step::Flip]), [5, 4, 0]);
    assert_eq!(run(&[crop(0, 1, 1, 1), crop(0, -1, 1, 3)]), [0, 2, 0]);
    assert_eq!(
        run(&[crop(isize::MIN, isize::MAX, 1, 2), Step::Resize(size(2, 2), Filter::Bilinear)]),
        [0; 4]
    );
}

/// A size, its channels, the size to resize it to, and the hash for each of two filters.
type Case = (Size, usize, Size, u64, u64);

fn assert_hashes(filters: [Filter; 2], cases: &[Case]) {
    let mut renderer = Renderer::default();
    for &(from, channels, to, first, second) in cases {
        let image = Random(7).image(from, channels);
        for (filter, expected) in filters.into_iter().zip([first, second]) {
            let step = Step::Resize(to, filter);
            let mut run = || hash(&render(&mut renderer, image.input(), &[step]).unwrap().data);
            assert_eq!(run(), expected, "{from:?} {step:?}");
            assert_eq!(crate::simd::portably(run), expected, "portable {from:?} {step:?}");
        }
    }
}

#[test]
fn bicubic_and_lanczos_match_pillow() {
    let cases = [
        (size(375, 500), 3, size(224, 224), 0x734f0e9289beacba, 0x9843d94d81ff5811),
        (size(31, 45), 3, size(60, 70), 0x577bf5c3d10373d4, 0xe5dc6f2f811b5757),
        (size(300, 700), 3, size(17, 23), 0x6a9406fc2837681f, 0x4620e8095f2d0ce9),
        (size(300, 40), 1, size(17, 23), 0x29022857ae7a8e91, 0xab564d6a7cfecefb),
        (size(64, 200), 1, size(64, 9), 0xd3275766e939992b, 0xef24670970ec475c),
        (size(30, 30), 4, size(45, 18), 0x35a7c5f881c1daca, 0x67061eeb50880814),
    ];
    assert_hashes([Filter::Bicubic, Filter::Lanczos], &cases);
}

#[test]
fn bilinear_and_nearest_match_pillow() {
    let cases = [
        (size(250, 290), 3, size(224, 224), 0x61e75dc2b0eca324, 0xdf9184f868fe9293),
        (size(290, 250), 3, size(224, 224), 0x623bdc82272fc958, 0x49214ed5c4c71015),
        (size(375, 500), 3, size(224, 224), 0xd31a937343583c90, 0xd480691e654cd2b8),
        (size(31, 45), 3, size(224, 224), 0x1b3b6b4741bd4133, 0x2687d425e7be1b6d),
        (size(300, 700), 3, size(17, 23), 0x7af1103ad57b4d5b, 0x911c367601fba5a5),
        (size(300, 40), 1, size(17, 23), 0xa303366624a0dbce, 0xaa0225eeec5abfb8),
        (size(64, 200), 1, size(64, 9), 0x4df10cffe377d704, 0x75d22494cd2131c3),
        (size(50, 90), 4, size(7, 11), 0xb20c4807e6f9a13b, 0x8794befb6f928156),
        (size(30, 30), 4, size(45, 18), 0x6d2e1ddbba6ff02a, 0x9daab71de892f581),
        (size(1, 1), 3, size(5, 4), 0x0b43aba629d5fb95, 0x0b43aba629d5fb95),
    ];
    assert_hashes([Filter::Bilinear, Filter::Nearest], &cases);
}

#[test]
fn white_stays_white_under_any_number_of_taps() {
    for from in [size(1, 70_000), size(70_000, 1)] {
        let image = Image { data: vec![255; from.pixels()], size: from, channels: 1 };
        let result = render(
            &mut Renderer::default(),
            image.input(),
            &[Step::Resize(size(1, 1), Filter::Bilinear)],
        )
        .unwrap();
        assert!(result.data[0] >= 254, "{from:?} gave {}", result.data[0]);
    }
}

#[test]
fn impossible_requests_are_errors() {
    let mut renderer = Renderer::default();
    let mut error = |data: &[u8], size, steps: &[Step], out_len| {
        let input = Input::Pixels { data, size, channels: 1 };
        renderer.render(input, steps, &mut vec![0; out_len]).unwrap_err().to_string()
    };
    assert_eq!(
        error(&[0; 3], size(2, 2), &[], 4),
        "the input of 3 bytes is not an image of shape (2, 2, 1)"
    );
    assert_eq!(
        error(&[0; 4], size(2, 2), &[], 5),
        "the output of 5 bytes is not an image of shape (2, 2, 1)"
    );
    assert_eq!(error(&[], size(0, 2), &[], 0), "an image of height 0 and width 2 has no pixels");
    let huge = [Step::Resize(size(usize::MAX, 2), Filter::Bilinear), crop(0, 0, 1, 1)];
    assert!(error(&[0], size(1, 1), &huge, 1).contains("over the limit"));
    let stretch = [Step::Resize(size(1, 100_000), Filter::Bilinear)];
    assert!(error(&[0; 100_000], size(100_000, 1), &stretch, 100_000).contains("too much memory"));
}
