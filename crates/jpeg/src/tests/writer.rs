//! Writes valid files that no ordinary encoder would: random Huffman codes, shared in any way
//! between components, over random coefficients.

use fastrand::Rng;

/// A Huffman code: its DHT bytes, and the bits and length for each symbol.
pub struct Code {
    pub definition: Vec<u8>,
    pub words: [(u32, u8); 256],
}

impl Code {
    pub fn random(rng: &mut Rng, mut symbols: Vec<u8>) -> Self {
        // Grows a tree with one spare leaf, favouring deep leaves as real codes do.
        let mut lengths = vec![1, 1];
        let bias = rng.usize(1..6);
        while lengths.len() <= symbols.len() {
            let leaves = (0..bias).map(|_| rng.usize(..lengths.len()));
            if let Some(leaf) =
                leaves.filter(|&leaf| lengths[leaf] < 16).max_by_key(|&leaf| lengths[leaf])
            {
                lengths[leaf] += 1;
                lengths.push(lengths[leaf]);
            }
        }
        lengths.sort();
        lengths.pop();
        // Mostly, the symbols that come first keep the short codes.
        let kept = if rng.u8(..4) == 0 { 0 } else { 10 };
        rng.shuffle(&mut symbols[kept..]);
        rng.shuffle(&mut symbols[..kept]);

        let (mut definition, mut words, mut next) = (vec![0; 16], [(0, 0); 256], 0);
        for (&symbol, &length) in symbols.iter().zip(&lengths) {
            definition[usize::from(length) - 1] += 1;
            definition.push(symbol);
            words[usize::from(symbol)] = (next >> (16 - length), length);
            next += 1 << (16 - length);
        }
        Self { definition, words }
    }
}

#[derive(Default)]
pub struct Output {
    pub bytes: Vec<u8>,
    pending: u64,
    count: u8,
}

impl Output {
    pub fn segment(&mut self, marker: u8, parts: &[&[u8]]) {
        let body = parts.concat();
        self.bytes.extend([0xff, marker]);
        self.bytes.extend((body.len() as u16 + 2).to_be_bytes());
        self.bytes.extend(body);
    }

    pub fn bits(&mut self, (bits, length): (u32, u8)) {
        self.pending = self.pending << length | u64::from(bits & ((1 << length) - 1));
        self.count += length;
        while self.count >= 8 {
            self.count -= 8;
            match (self.pending >> self.count) as u8 {
                0xff => self.bytes.extend([0xff, 0]),
                byte => self.bytes.push(byte),
            }
        }
    }

    pub fn coefficient(&mut self, code: &Code, run: usize, value: i32) {
        let size = (32 - value.unsigned_abs().leading_zeros()) as u8;
        self.bits(code.words[16 * run + usize::from(size)]);
        self.bits(((value - i32::from(value < 0)) as u32, size));
    }

    pub fn pad(&mut self) {
        self.bits((0xff, (8 - self.count) % 8));
    }

    pub fn marker(&mut self, marker: u8) {
        self.pad();
        self.bytes.extend([0xff, marker]);
    }
}

/// A random colour image. With a `step` of 1 its blocks nearly always stay in the range that real
/// pixels give.
pub fn write(rng: &mut Rng, (width, height): (u16, u16), interval: u16, step: u16) -> Vec<u8> {
    let mut out = Output::default();
    out.marker(0xd8);
    out.segment(0xdb, &[&[0x10], &step.to_be_bytes().repeat(64)]);
    let (across, down) = (rng.u8(1..=2), rng.u8(1..=2));
    let components = [3, 1, 16 * across + down, 0, 2, 0x11, 0, 3, 0x11, 0];
    out.segment(0xc1, &[&[8], &height.to_be_bytes(), &width.to_be_bytes(), &components]);
    let codes = [0, 1, 2].map(|id| {
        let mut symbols: Vec<u8> = (0..=255)
            .filter(|byte| matches!((byte >> 4, byte & 15), (0 | 15, 0) | (_, 1..=10)))
            .collect();
        symbols.sort_by_key(|byte| (byte >> 4) + (byte & 15));
        let (dc, ac) = (Code::random(rng, (0..12).collect()), Code::random(rng, symbols));
        out.segment(0xc4, &[&[id], &dc.definition, &[0x10 + id], &ac.definition]);
        (dc, ac)
    });
    out.segment(0xdd, &[&interval.to_be_bytes()]);
    let (mixed, chosen) = ([(); 3].map(|()| (rng.u8(..3), rng.u8(..3))), rng.usize(..3));
    let chosen = [[(0, 0); 3], [(0, 0), (1, 1), (1, 1)], mixed][chosen];
    let [y, cb, cr] = chosen.map(|(dc, ac)| 16 * dc + ac);
    out.segment(0xda, &[&[3, 1, y, 2, cb, 3, cr, 0, 63, 0]]);

    let mcus = usize::from(width.div_ceil(8 * u16::from(across)))
        * usize::from(height.div_ceil(8 * u16::from(down)));
    let (mut predictions, mut density, interval) = ([0; 3], 0, usize::from(interval));
    for mcu in 0..mcus {
        if interval > 0 && mcu > 0 && mcu % interval == 0 {
            out.marker(0xd0 + ((mcu / interval - 1) % 8) as u8);
            predictions = [0; 3];
        }
        // Long stretches of one density, flat ones among them, upset the sharing out of the work.
        if mcu == 0 || rng.u8(..) == 0 {
            density = [0, 5, 40, 150, 255][rng.usize(..5)];
        }
        for component in std::iter::repeat_n(0, usize::from(across * down)).chain([1, 2]) {
            let (dc, ac) = chosen[component];
            let value = if density == 0 { 0 } else { rng.i32(-1023..1024) >> rng.u8(..10) };
            out.coefficient(&codes[usize::from(dc)].0, 0, value - predictions[component]);
            predictions[component] = value;
            write_ac(&mut out, rng, &codes[usize::from(ac)].1, density);
        }
    }
    out.marker(0xd9);
    out.bytes
}

/// `density` out of 255 coefficients are not zero.
fn write_ac(out: &mut Output, rng: &mut Rng, code: &Code, density: u8) {
    let mut run = 0;
    for _ in 1..64 {
        if rng.u8(..255) >= density {
            run += 1;
            continue;
        }
        (0..run / 16).for_each(|_| out.coefficient(code, 15, 0));
        let largest = [1, 3, 7, 1023 >> rng.u8(..8)][rng.usize(..4)];
        out.coefficient(code, run % 16, rng.i32(1..=largest) * [-1, 1][rng.usize(..2)]);
        run = 0;
    }
    if run > 0 {
        out.coefficient(code, 0, 0);
    }
}
