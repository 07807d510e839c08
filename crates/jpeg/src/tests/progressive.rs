//! Progressive files with random coefficients, codes and sequences of scans.

use std::ops::Range;

use super::writer::{Code, Output};
use super::*;

struct Scan {
    components: Range<usize>,
    band: Range<usize>,
    shift: u8,
    refines: bool,
}

/// Codes each bit of each coefficient once, in random bands.
fn script(rng: &mut Rng, components: usize) -> Vec<Scan> {
    let groups = match rng.u8(..3) {
        0 if components == 3 => vec![0..1, 1..2, 2..3],
        1 if components == 3 => vec![0..1, 1..3],
        _ => std::iter::once(0..components).collect(),
    };
    let mut parts: Vec<_> = groups.into_iter().map(|group| (group, 0..1, rng.u8(..3))).collect();
    for component in 0..components {
        let cut = rng.usize(2..90).min(64);
        let bands = [1..cut, cut..64].into_iter().filter(|band| !band.is_empty());
        parts.extend(bands.map(|band| (component..component + 1, band, rng.u8(..4))));
    }
    let mut scans = Vec::new();
    for round in 0..4 {
        for (components, band, first_shift) in parts.iter().cloned() {
            if let Some(shift) = first_shift.checked_sub(round) {
                scans.push(Scan { components, band, shift, refines: round > 0 });
            }
        }
    }
    scans
}

/// Writes the blocks of one restart interval.
struct BlockWriter<'a> {
    out: &'a mut Output,
    code: &'a Code,
    scan: &'a Scan,
    predictions: [i32; 3],
    /// Blocks whose end has yet to be written, and the correction bits that will follow it.
    unended: u32,
    corrections: Vec<u32>,
}

impl BlockWriter<'_> {
    fn dc(&mut self, component: usize, value: i32) {
        let value = value >> self.scan.shift;
        if self.scan.refines {
            return self.out.bits((value as u32, 1));
        }
        self.out.coefficient(self.code, 0, value - self.predictions[component]);
        self.predictions[component] = value;
    }

    fn ac(&mut self, block: &[i32; 64]) {
        let values = block.map(|value| value / (1 << self.scan.shift));
        let is_new = |value: i32| if self.scan.refines { value.abs() == 1 } else { value != 0 };
        let values = &values[self.scan.band.clone()];
        let coded = values.iter().rposition(|&value| is_new(value)).map_or(0, |last| last + 1);
        if coded > 0 {
            self.end_blocks();
        }
        let mut run = 0;
        for (index, &value) in values.iter().enumerate() {
            if is_new(value) || (value == 0 && run == 15 && index < coded) {
                self.out.coefficient(self.code, std::mem::take(&mut run), value);
                self.correct();
            } else if value == 0 {
                run += 1;
            } else {
                self.corrections.push(value.unsigned_abs());
            }
        }
        self.unended += u32::from(coded < values.len());
    }

    fn end_blocks(&mut self) {
        if let Some(run) = self.unended.checked_ilog2() {
            self.out.coefficient(self.code, run as usize, 0);
            self.out.bits((std::mem::take(&mut self.unended), run as u8));
            self.correct();
        }
    }

    fn correct(&mut self) {
        for bit in self.corrections.drain(..) {
            self.out.bits((bit, 1));
        }
    }
}

fn random_blocks(rng: &mut Rng, count: usize) -> Vec<[i32; 64]> {
    let (mut density, mut least) = (0, 1);
    let block = |index| {
        if index == 0 || rng.u8(..12) == 0 {
            // A block that is full of large values has the longest run of correction bits.
            (density, least) =
                [(0, 1), (5, 1), (40, 1), (150, 1), (255, 1), (250, 8)][rng.usize(..6)];
        }
        from_fn(|position| match position {
            0 => rng.i32(-1023..1024) >> rng.u8(..10),
            _ if rng.u8(..255) >= density => 0,
            _ => {
                let largest = [1, 3, 7, 1023 >> rng.u8(..8)][rng.usize(..4)];
                rng.i32(least..=largest.max(least)) * [-1, 1][rng.usize(..2)]
            }
        })
    };
    (0..count).map(block).collect()
}

/// A random image, without the last `dropped` of its scans.
fn write(rng: &mut Rng, (width, height): (usize, usize), dropped: usize) -> Vec<u8> {
    let components = if rng.u8(..4) == 0 { 1 } else { 3 };
    let (across, down) =
        if components == 1 { (1, 1) } else { (rng.usize(1..=2), rng.usize(1..=2)) };
    let mut out = Output::default();
    out.marker(0xd8);
    out.segment(0xdb, &[&[0], &[1; 64]]);
    let described = [components as u8, 1, (16 * across + down) as u8, 0, 2, 0x11, 0, 3, 0x11, 0];
    let [rows, columns] = [height, width].map(|len| (len as u16).to_be_bytes());
    out.segment(0xc2, &[&[8], &rows, &columns, &described[..1 + 3 * components]]);

    let (mcu_columns, mcu_rows) = (width.div_ceil(8 * across), height.div_ceil(8 * down));
    let stride = mcu_columns * across;
    let planes = [(); 3].map(|()| random_blocks(rng, stride * mcu_rows * down));
    let scans = script(rng, components);
    for scan in &scans[..scans.len() - dropped] {
        let is_dc = scan.band.start == 0;
        let mut symbols: Vec<u8> =
            (0..=255).filter(|byte| if is_dc { *byte < 12 } else { byte & 15 <= 10 }).collect();
        symbols.sort_by_key(|byte| (byte >> 4) + (byte & 15));
        let code = Code::random(rng, symbols);
        out.segment(0xc4, &[&[if is_dc { 0 } else { 0x10 }], &code.definition]);
        let interval = [0, 0, 0, 1, 7][rng.usize(..5)];
        out.segment(0xdd, &[&[0, interval]]);
        let selected: Vec<u8> =
            scan.components.clone().flat_map(|index| [index as u8 + 1, 0]).collect();
        let shifts = u8::from(scan.refines) * (scan.shift + 1) * 16 + scan.shift;
        let band = [scan.band.start as u8, scan.band.end as u8 - 1];
        out.segment(0xda, &[&[scan.components.len() as u8], &selected, &band, &[shifts]]);

        let (columns, rows, luma) = match scan.components.end {
            1 => (width.div_ceil(8), height.div_ceil(8), (1, 1)),
            _ => (mcu_columns, mcu_rows, (across, down)),
        };
        let units: Vec<usize> = (0..rows * columns).collect();
        let interval = if interval == 0 { units.len() } else { interval.into() };
        for (index, units) in units.chunks(interval).enumerate() {
            if index > 0 {
                out.marker(0xd0 + ((index - 1) % 8) as u8);
            }
            let mut writer = BlockWriter {
                out: &mut out,
                code: &code,
                scan,
                predictions: [0; 3],
                unended: 0,
                corrections: Vec::new(),
            };
            for unit in units {
                for component in scan.components.clone() {
                    let (across, down) = if component == 0 { luma } else { (1, 1) };
                    for block in 0..across * down {
                        let row = unit / columns * down + block / across;
                        let block = &planes[component]
                            [row * stride + unit % columns * across + block % across];
                        if is_dc { writer.dc(component, block[0]) } else { writer.ac(block) }
                    }
                }
            }
            writer.end_blocks();
        }
        out.pad();
    }
    out.marker(0xd9);
    out.bytes
}

#[test]
fn matches_the_library_whatever_the_scans() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(20));
    for case in 0..200 {
        let largest = if case % 20 == 0 { 300 } else { 60 };
        let size = (rng.usize(5..largest), rng.usize(1..largest));
        let jpeg = write(&mut rng, size, 0);
        assert_matches(&mut decoder, &mut rng, &jpeg, 3, &format!("case {case}"));
    }
}

#[test]
fn a_file_that_lacks_a_scan_or_its_end_is_declined() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(21));
    for _ in 0..20 {
        assert!(decode(&mut decoder, &write(&mut rng, (20, 20), 1), CORNER).is_none());
    }
    let jpeg = write(&mut rng, (20, 20), 0);
    for length in (0..jpeg.len()).rev().step_by(7) {
        assert!(decode(&mut decoder, &jpeg[..length], CORNER).is_none(), "took {length} bytes");
    }
}

#[test]
fn a_mutated_file_is_declined_or_matches() {
    let (mut decoder, mut rng) = (Decoder::default(), Rng::with_seed(22));
    let mut taken = 0;
    for _ in 0..60 {
        let size = (rng.usize(5..30), rng.usize(1..30));
        let original = write(&mut rng, size, 0);
        for _ in 0..100 {
            let jpeg = mutate(&mut rng, &original);
            taken += usize::from(check(&mut decoder, &jpeg, choice(&mut rng)));
        }
    }
    assert!((300..5000).contains(&taken), "{taken} of 6000 were taken");
}
