//! Reads bits, most significant first.

#[derive(Clone, Copy)]
pub struct Bits<'a> {
    bytes: &'a [u8],
    /// The first byte not counted in `count`.
    next: usize,
    /// The coming bits, at the top.
    pub window: u64,
    count: u32,
}

impl<'a> Bits<'a> {
    pub fn new(bytes: &'a [u8], position: usize) -> Self {
        let mut bits = Self { bytes, next: position / 8, window: 0, count: 0 };
        bits.refill();
        bits.consume(position as u8 % 8);
        bits
    }

    /// Tops the window up to at least 56 bits.
    #[inline(always)]
    pub fn refill(&mut self) {
        let word = self.bytes[self.next..self.next + 8].try_into().expect("8 bytes");
        self.window |= u64::from_be_bytes(word) >> self.count;
        self.next += (63 ^ self.count) as usize / 8;
        self.count |= 56;
    }

    #[inline(always)]
    pub fn consume(&mut self, length: u8) {
        self.window <<= length;
        self.count -= u32::from(length);
    }

    /// Consumes `length` bits and reads the last of them, those under `mask`, as a signed
    /// magnitude.
    #[inline(always)]
    pub fn value(&mut self, length: u8, mask: u16) -> i16 {
        let raw = self.window.rotate_left(length.into()) as u32 & u32::from(mask);
        self.consume(length);
        let negative = raw.wrapping_sub(mask.into());
        (if raw <= u32::from(mask) / 2 { negative } else { raw }) as i16
    }

    pub fn position(&self) -> usize {
        8 * self.next - self.count as usize
    }
}
