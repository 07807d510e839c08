//! The segments before the entropy-coded data.

use crate::block::{Block, SLOTS};
use crate::huffman::Definition;
use crate::{Declined, require};

/// The tables of one component.
#[derive(Clone, Copy)]
pub struct Component<'a> {
    pub quantizer: Block,
    pub dc: Definition<'a>,
    pub ac: Definition<'a>,
}

/// What the headers say about a file that can be decoded here.
pub struct Header<'a> {
    pub width: usize,
    pub height: usize,
    /// Luma blocks across an MCU (minimum coded unit): 1 or 2. Each chroma component has one block
    /// an MCU.
    pub across: usize,
    /// Luma blocks down an MCU: 1 or 2.
    pub down: usize,
    /// MCUs in a restart interval. A file without restart markers is a single interval.
    pub interval: usize,
    /// Everything after the scan header.
    pub data: &'a [u8],
    components: [Component<'a>; 3],
    grey: bool,
}

/// The segments met so far.
#[derive(Default)]
struct Segments<'a> {
    frame: Option<&'a [u8]>,
    quantizers: [Option<Block>; 4],
    dc: [Option<Definition<'a>>; 4],
    ac: [Option<Definition<'a>>; 4],
    interval: usize,
    jfif: bool,
    adobe_transform: Option<u8>,
}

impl<'a> Header<'a> {
    pub fn parse(jpeg: &'a [u8]) -> Result<Self, Declined> {
        let mut rest = jpeg.strip_prefix(b"\xff\xd8").ok_or(Declined)?;
        let mut segments = Segments::default();
        loop {
            // Any number of fill bytes may precede a marker.
            while rest.starts_with(b"\xff\xff") {
                rest = &rest[1..];
            }
            let &[0xff, marker, high, low] = take(&mut rest, 4)? else { return Err(Declined) };
            let body = take(&mut rest, number(high, low).checked_sub(2).ok_or(Declined)?)?;
            match marker {
                0xc0 | 0xc1 => require(segments.frame.replace(body).is_none())?,
                0xc4 => segments.read_huffman(body)?,
                0xda => return segments.finish(body, rest),
                0xdb => segments.read_quantizers(body)?,
                0xdd => {
                    let &[high, low] = body else { return Err(Declined) };
                    segments.interval = number(high, low);
                }
                0xe0..=0xef | 0xfe => segments.read_metadata(marker, body)?,
                _ => return Err(Declined),
            }
        }
    }

    /// Luma, then the two chroma components unless the image is grey.
    pub fn components(&self) -> &[Component<'a>] {
        &self.components[..if self.grey { 1 } else { 3 }]
    }

    pub fn mcu_columns(&self) -> usize {
        self.width.div_ceil(8 * self.across)
    }

    pub fn mcus(&self) -> usize {
        self.mcu_columns() * self.height.div_ceil(8 * self.down)
    }

    pub fn mcu_blocks(&self) -> usize {
        self.across * self.down + self.components().len() - 1
    }

    /// The component that the `block`th block of an MCU belongs to.
    pub fn component_of(&self, block: usize) -> usize {
        (block + 1).saturating_sub(self.across * self.down)
    }
}

impl<'a> Segments<'a> {
    fn read_huffman(&mut self, mut body: &'a [u8]) -> Result<(), Declined> {
        while let Some(&id) = body.split_off_first() {
            let counts = take(&mut body, 16)?;
            let symbols = take(&mut body, counts.iter().map(|&count| usize::from(count)).sum())?;
            let slot = match id {
                0x00..=0x03 if symbols.iter().all(|&size| size < 16) => {
                    &mut self.dc[usize::from(id)]
                }
                0x10..=0x13 => &mut self.ac[usize::from(id & 3)],
                _ => return Err(Declined),
            };
            *slot = Some(Definition::new(counts, symbols)?);
        }
        Ok(())
    }

    fn read_quantizers(&mut self, mut body: &[u8]) -> Result<(), Declined> {
        while let Some(&id) = body.split_off_first() {
            require(matches!(id, 0x00..=0x03 | 0x10..=0x13))?;
            let width = usize::from(id >> 4) + 1;
            let mut quantizer = Block::ZERO;
            for (step, slot) in take(&mut body, 64 * width)?.chunks_exact(width).zip(SLOTS) {
                let step = step.iter().fold(0, |sum, &byte| sum << 8 | u32::from(byte));
                quantizer.0[usize::from(slot)] = i16::try_from(step).map_err(|_| Declined)?;
            }
            self.quantizers[usize::from(id & 3)] = Some(quantizer);
        }
        Ok(())
    }

    /// Notes what decides the colour space, and declines the metadata that zune-jpeg refuses.
    fn read_metadata(&mut self, marker: u8, body: &[u8]) -> Result<(), Declined> {
        const EXTENDED_XMP: &[u8] = b"http://ns.adobe.com/xmp/extension/\0";
        match marker {
            0xe0 if body.starts_with(b"JFIF\0") && body.len() >= 14 => self.jfif = true,
            0xe1 if body.starts_with(EXTENDED_XMP) => {
                require(body.len() >= EXTENDED_XMP.len() + 40)?
            }
            0xee if body.starts_with(b"Adobe") => {
                self.adobe_transform = Some(*body.get(11).ok_or(Declined)?)
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(&self, scan: &[u8], data: &'a [u8]) -> Result<Header<'a>, Declined> {
        let Some(&[8, h1, h0, w1, w0, count @ (1 | 3), ref described @ ..]) = self.frame else {
            return Err(Declined);
        };
        let &[scanned, ref selected @ .., 0, 63, 0] = scan else { return Err(Declined) };
        let (width, height, grey) = (number(w1, w0), number(h1, h0), count == 1);
        require(width > 0 && height > 0 && scanned == count)?;
        require(
            described.len() == 3 * usize::from(count) && selected.len() == 2 * usize::from(count),
        )?;

        let (across, down) = match *described {
            // A lone component is coded block by block, whatever its sampling factors.
            [_, 0x11 | 0x12 | 0x21 | 0x22, _] => (1, 1),
            [y, luma @ (0x11 | 0x12 | 0x21 | 0x22), _, cb, 0x11, _, cr, 0x11, _] => {
                let rgb =
                    self.adobe_transform.map_or([y, cb, cr] == *b"RGB", |transform| transform == 0);
                require((self.jfif || !rgb) && y != cb && y != cr && cb != cr)?;
                (usize::from(luma >> 4), usize::from(luma & 15))
            }
            _ => return Err(Declined),
        };
        // zune-jpeg upsamples rows of one or two chroma samples with another filter.
        require(across == 1 || width > 4)?;

        let component = |index: usize| {
            let (described, selected) = (&described[3 * index..], &selected[2 * index..]);
            require(described[0] == selected[0])?;
            Ok(Component {
                quantizer: defined(&self.quantizers, described[2])?,
                dc: defined(&self.dc, selected[1] >> 4)?,
                ac: defined(&self.ac, selected[1] & 15)?,
            })
        };
        let components =
            if grey { [component(0)?; 3] } else { [component(0)?, component(1)?, component(2)?] };
        let mut header =
            Header { width, height, across, down, interval: self.interval, data, components, grey };
        if header.interval == 0 {
            header.interval = header.mcus();
        }
        Ok(header)
    }
}

fn defined<T: Copy>(tables: &[Option<T>], id: u8) -> Result<T, Declined> {
    tables.get(usize::from(id)).copied().flatten().ok_or(Declined)
}

fn take<'a>(bytes: &mut &'a [u8], count: usize) -> Result<&'a [u8], Declined> {
    bytes.split_off(..count).ok_or(Declined)
}

fn number(high: u8, low: u8) -> usize {
    usize::from(u16::from_be_bytes([high, low]))
}
