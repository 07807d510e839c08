//! Adjustments that remap each channel by a table made from its values.

use crate::simd::vectorized;

type Table = [u8; 256];

fn identity() -> Table {
    std::array::from_fn(|value| value as u8)
}

fn remap<const CHANNELS: usize>(pixels: &mut [u8], tables: &[Table; CHANNELS]) {
    for pixel in pixels.as_chunks_mut::<CHANNELS>().0 {
        pixel.iter_mut().zip(tables).for_each(|(value, table)| *value = table[usize::from(*value)]);
    }
}

pub(super) fn auto_contrast<const CHANNELS: usize>(pixels: &mut [u8]) {
    // Whole vectors and whole pixels, so that each lane sees one channel.
    const LANES: usize = 96;
    let (lows, highs) = vectorized(
        #[inline(always)]
        || {
            let (mut lows, mut highs) = ([u8::MAX; LANES], [0; LANES]);
            for block in pixels.chunks(LANES) {
                for ((low, high), &value) in lows.iter_mut().zip(&mut highs).zip(block) {
                    (*low, *high) = (value.min(*low), value.max(*high));
                }
            }
            (lows, highs)
        },
    );
    let tables: [Table; CHANNELS] = std::array::from_fn(|channel| {
        let low = lows[channel..].iter().step_by(CHANNELS).fold(u8::MAX, |a, &b| a.min(b));
        let high = highs[channel..].iter().step_by(CHANNELS).fold(0, |a, &b| a.max(b));
        if high <= low {
            return identity();
        }
        let scale = 255.0 / f64::from(high - low);
        identity().map(|value| (f64::from(value) * scale - f64::from(low) * scale) as u8)
    });
    // Many photos span the full range already.
    if tables != [identity(); CHANNELS] {
        remap(pixels, &tables);
    }
}

pub(super) fn equalize<const CHANNELS: usize>(pixels: &mut [u8]) {
    // Neighbouring pixels are often equal. Counting them in different histograms spares one waiting
    // for the other.
    const HISTOGRAMS: usize = 6;
    let mut histograms = [[0_u32; 256]; HISTOGRAMS];
    let mut count = |values: &[u8]| {
        histograms
            .iter_mut()
            .zip(values)
            .for_each(|(histogram, &value)| histogram[usize::from(value)] += 1);
    };
    let (blocks, rest) = pixels.as_chunks::<HISTOGRAMS>();
    blocks.iter().for_each(|block| count(block));
    count(rest);

    let total = (pixels.len() / CHANNELS) as u32;
    let tables: [Table; CHANNELS] = std::array::from_fn(|channel| {
        let counts: [u32; 256] = std::array::from_fn(|value| {
            histograms[channel..].iter().step_by(CHANNELS).map(|part| part[value]).sum()
        });
        let brightest = counts.into_iter().rfind(|&count| count > 0).unwrap_or(0);
        let step = (total - brightest) / 255;
        if step == 0 {
            return identity();
        }
        let mut darker = step / 2;
        counts.map(|count| {
            let level = (darker / step).min(255);
            darker += count;
            level as u8
        })
    });
    remap(pixels, &tables);
}
