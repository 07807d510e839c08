//! Image stages.

use forebay_plan::Draws;

use super::*;

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut draws = Draws::new(seed);
    (0..len).map(|_| draws.bits() as u8).collect()
}

fn png(height: u32, width: u32, color: png::ColorType) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(color);
    let pixels = noise((height * width) as usize * color.samples(), height.into());
    encoder.write_header().unwrap().write_image_data(&pixels).unwrap();
    file
}

fn photos() -> Table {
    let sizes = [(40, 31), (17, 50), (33, 33), (64, 20)];
    let files = |color| strings(&sizes.map(|(height, width)| png(height, width, color)));
    table([("image", files(png::ColorType::Rgb)), ("mask", files(png::ColorType::Grayscale))])
}

/// Images in which each pixel holds its own row and column, counted from 1.
fn grid(rows: usize, height: u8, width: u8) -> Table {
    let image = (1..=height).flat_map(|y| (1..=width).flat_map(move |x| [y, x]));
    let images = image.collect::<Vec<_>>().repeat(rows);
    table([("image", array(&[rows, height.into(), width.into(), 2], &images))])
}

/// The first pixel of each image of a [`grid`].
fn corners(stages: &str, source: &Table) -> Vec<[u8; 2]> {
    let batch = run(stages, source).unwrap();
    let images = dense(&batch, "image");
    images.data.chunks(images.row_bytes()).map(|image| [image[0], image[1]]).collect()
}

#[test]
fn random_recipes_give_the_same_bytes_fused_and_unfused() {
    let stages = [
        "resize field='image', size=24, masks=['mask']",
        "resize field='image', size=[9, 30], masks=['mask']",
        "center_crop field='image', size=21, masks=['mask']",
        "random_crop field='image', size=[12, 14], padding=2, pad_if_needed=true, masks=['mask']",
        "random_resized_crop field='image', size=16, masks=['mask']",
        "random_flip field='image', masks=['mask']",
        "random_flip field='mask'",
        "color_jitter field='image', brightness=0.4, contrast=[0.5, 2], saturation=1, hue=0.1",
        "rand_augment field='image'",
        "rand_augment field='mask', num_ops=3, magnitude=20",
        "random_erasing field='image', p=0.8, value=[1, 2, 3]",
        "resize field='image', size=13, max_size=19, interpolation='lanczos', masks=['mask']",
        "random_resized_crop field='image', size=26, interpolation='bicubic', masks=['mask']",
        "center_crop field='image', size=35, masks=['mask'], mask_fill=255",
        "rand_augment field='image', p=0.7, masks=['mask'], mask_fill=9",
        "random_grayscale field='image', p=0.5",
        "gaussian_blur field='image', kernel_size=3, p=0.5",
        "random_solarize field='image'",
    ];
    let (source, mut draws) = (photos(), Draws::new(1));
    for _ in 0..200 {
        let mut pick = |_| stages[draws.below(stages.len() as u64) as usize];
        let recipe = format!(
            "decode_image field='image'
            decode_image field='mask', mode='gray'
            {}
            center_crop field='image', size=[10, 12], masks=['mask']
            normalize field='image', mean=[0.1, 0.2, 0.3], std=0.5
            cast field='mask', dtype='int64'
            channels_first field='image'",
            [(); 5].map(&mut pick).join("\n")
        );
        assert_eq!(dense(&run(&recipe, &source).unwrap(), "image").shape, [4, 3, 10, 12]);
    }
}

#[test]
fn sizes_and_centres_round_as_in_torchvision() {
    let shape =
        |stages, source: &Table| dense(&run(stages, source).unwrap(), "image").shape.clone();
    assert_eq!(shape("resize field='image', size=10", &grid(1, 15, 22)), [1, 10, 14, 2]);
    assert_eq!(shape("resize field='image', size=10", &grid(1, 22, 15)), [1, 14, 10, 2]);
    // Halves go to the even neighbour: 2.5 to 2, and 3.5 to 4.
    assert_eq!(corners("center_crop field='image', size=2", &grid(1, 7, 9)), [[3, 5]]);
    let padded = run("center_crop field='image', size=[1, 4]", &grid(1, 1, 1)).unwrap();
    assert_eq!(*dense(&padded, "image").data, [0, 0, 1, 1, 0, 0, 0, 0]);
    // No draw fits, so the crop is the centre at the widest ratio allowed: 3 by 4.
    let fallback = "random_resized_crop field='image', size=[3, 4], scale=[0.9, 1]";
    assert_eq!(corners(fallback, &grid(1, 3, 99)), [[1, 48]]);
}

#[test]
fn a_padded_crop_starts_at_every_place_equally_often() {
    let mut counts = std::collections::BTreeMap::new();
    for corner in
        corners("random_crop field='image', size=1, padding=[1, 0, 0, 0]", &grid(1200, 2, 2))
    {
        *counts.entry(corner).or_insert(0) += 1;
    }
    // Two of the six offsets are padding.
    assert!((340..460).contains(&counts.remove(&[0, 0]).unwrap()));
    assert!(
        counts.len() == 4 && counts.values().all(|count| (155..245).contains(count)),
        "{counts:?}"
    );
}

#[test]
fn masks_move_with_their_image_and_are_never_blended() {
    let mut source = grid(8, 20, 30);
    let labels: Vec<i64> = (0..8 * 20 * 30).map(|index| 1000 * (index % 30 + 1)).collect();
    source.set("mask", array(&[8, 20, 30], &labels));
    let stages = "
        random_resized_crop field='image', size=40, masks=['mask']
        random_flip field='image', masks=['mask']";
    let batch = run(stages, &source).unwrap();
    let pixels = dense(&batch, "image").data.chunks(2);
    for (pixel, label) in pixels.zip(dense(&batch, "mask").values::<i64>().unwrap()) {
        assert!(label % 1000 == 0 && (label / 1000 - i64::from(pixel[1])).abs() <= 1);
    }
    let uneven = format!("center_crop field='mask', size=5\n{stages}");
    assert_fails(run(&uneven, &source), 0, "the mask is 5 by 5, but \"image\" is 20 by 30");
}

#[test]
fn bad_images_name_their_row() {
    assert_fails(run("decode_image field='image'", &photos()), 1, "add resize(\"image\"");
    let stages = "decode_image field='image'\nrandom_crop field='image', size=20";
    assert_fails(run(stages, &photos()), 1, "random_crop (stage 2): field \"image\": a crop of 20");
    let whole = png(30, 30, png::ColorType::Rgb);
    let source = table([("image", strings(&[&whole[..], &whole, &whole[..999]]))]);
    assert_fails(run(stages, &source), 2, "decode_image (stage 1): field \"image\": ");
}

/// These must never change: a resumed run has to see the crops that it would have seen.
#[test]
fn golden_draws() {
    let source = grid(6, 50, 60);
    let drawn = [
        "random_flip field='image'",
        "random_flip field='image', p=0\nrandom_flip field='image'",
        "random_crop field='image', size=8, padding=1",
        "random_resized_crop field='image', size=100",
    ];
    let drawn = drawn.map(|stages| format!("{:?}", corners(stages, &source)));
    assert_eq!(
        drawn,
        [
            "[[1, 60], [1, 60], [1, 1], [1, 1], [1, 1], [1, 1]]",
            "[[1, 60], [1, 60], [1, 60], [1, 60], [1, 60], [1, 60]]",
            "[[10, 42], [3, 34], [41, 20], [23, 43], [19, 2], [36, 35]]",
            "[[3, 7], [6, 2], [8, 13], [1, 6], [22, 37], [23, 22]]"
        ]
    );
}

#[test]
fn erasing_is_the_same_on_the_trainer_and_in_either_layout() {
    let source = table([("image", array(&[6, 20, 30, 3], &noise(6 * 1800, 1)))]);
    let (normalize, planes) =
        ("normalize field='image', mean=0.5, std=0.5", "channels_first field='image'");
    let plain = run(&format!("{normalize}\n{planes}"), &source).unwrap();
    for value in ["7", "[7, 8, 9]", "'random'"] {
        let erase = format!("random_erasing field='image', p=1, value={value}");
        let stages = format!("{normalize}\n{erase}\n{planes}");
        let batch = run(&stages, &source).unwrap();
        assert_eq!(run(&format!("{planes}\n{normalize}\n{erase}"), &source).as_ref(), Ok(&batch));
        let program = Program::compile(&pipeline(&stages), &schema_of(&source)).unwrap();
        assert_eq!(program.row_bytes(), Some((1800 + 8, 4 * 1800)));

        let values = |batch| dense(batch, "image").values::<f32>().unwrap().iter();
        let changed = values(&batch).zip(values(&plain)).filter(|(new, old)| new != old);
        let changed: Vec<f32> = changed.map(|(new, _)| *new).collect();
        let mean =
            |of: fn(f32) -> f32| changed.iter().map(|&v| of(v)).sum::<f32>() / changed.len() as f32;
        match value {
            "7" => assert_eq!(mean(|v| v), 7.0),
            "'random'" => assert!(mean(|v| v).abs() < 0.1 && (mean(|v| v * v) - 1.0).abs() < 0.1),
            _ => assert_eq!(mean(|v| v), 8.0),
        }
        assert_eq!(changed.len(), 1575, "the rectangles must never change");
    }
}
