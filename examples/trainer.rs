//! Trains a perceptron on TFRecords of labelled images.
//!
//! ```text
//! cargo run --release --example trainer -- 'data/train-*.tfrecord' CLASSES
//! ```
//!
//! Each record is a `tf.train.Example` with an encoded `image` and a `label` from 0. With
//! `FOREBAY_SERVICE` set, the service makes the batches.

use std::error::Error;

use forebay::{DType, Feature, Loader, LoaderOptions};

const SIDE: u32 = 16;
const INPUTS: usize = (SIDE * SIDE * 3) as usize;
const EPOCHS: u64 = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [shards, classes] = &arguments[..] else {
        return Err("usage: trainer SHARDS CLASSES".into());
    };
    // A loader has threads of its own, so any executor will do.
    futures::executor::block_on(train(shards, classes.parse()?))
}

async fn train(shards: &str, classes: usize) -> Result<(), Box<dyn Error>> {
    let pipeline = forebay::read_tfrecord([shards])
        .shuffle()
        .parse_example([
            ("image", Feature::fixed_len(&[], DType::Bytes)),
            ("label", Feature::fixed_len(&[], DType::I64)),
        ])
        .decode_image("image")
        .resize("image", (SIDE, SIDE))
        .random_flip("image")
        .normalize("image", &[0.5], &[0.25])
        .batch(64);
    let mut loader = Loader::open(&pipeline, LoaderOptions::new()).await?;
    let mut weights = vec![[0.0; INPUTS]; classes];

    for epoch in 0..EPOCHS {
        let (mut batches, mut hits, mut seen) = (loader.epoch(), 0, 0);
        while let Some(batch) = batches.next().await {
            let batch = batch?;
            let images = batch.values::<f32>("image")?.chunks_exact(INPUTS);
            for (image, &label) in images.zip(batch.values::<i64>("label")?) {
                let label = usize::try_from(label).ok().filter(|&label| label < classes);
                let label = label.ok_or("a label is outside 0..CLASSES")?;
                hits += u64::from(learn(&mut weights, image, label));
                seen += 1;
            }
        }
        println!("epoch {epoch}: {hits} of {seen} right");
    }
    Ok(())
}

/// Guesses the image's class, corrects the weights if that was wrong, and says if it was right.
fn learn(weights: &mut [[f32; INPUTS]], image: &[f32], label: usize) -> bool {
    let scores = weights.iter().map(|row| row.iter().zip(image).map(|(w, x)| w * x).sum::<f32>());
    let best = scores.enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
    let guess = best.map_or(label, |(class, _)| class);
    if guess != label {
        for (input, pixel) in image.iter().enumerate() {
            weights[label][input] += pixel;
            weights[guess][input] -= pixel;
        }
    }
    guess == label
}
