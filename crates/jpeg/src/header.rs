//! The segments around the entropy-coded data.

use std::ops::Range;

use crate::block::{Block, SLOTS};
use crate::huffman::Definition;
use crate::{Declined, require};

pub const END_OF_IMAGE: &[u8] = b"\xff\xd9";

/// What the headers say about the whole image, if it can be decoded here.
pub struct Header {
    /// The size that is decoded, which is smaller than the stored one if `side` is below 8.
    pub width: usize,
    pub height: usize,
    /// The samples along each side of a decoded block: 8, or 4, 2 or 1 at reduced scale.
    pub side: usize,
    /// Luma blocks across an MCU (minimum coded unit): 1 or 2. Each chroma component has one block
    /// an MCU.
    pub across: usize,
    /// Luma blocks down an MCU: 1 or 2.
    pub down: usize,
    /// 1 for grey, or 3 for luma and then the two chroma components.
    pub components: usize,
    pub quantizers: [Block; 3],
    pub progressive: bool,
    ids: [u8; 3],
}

impl Header {
    pub fn mcu_columns(&self) -> usize {
        self.width.div_ceil(self.side * self.across)
    }

    pub fn mcu_rows(&self) -> usize {
        self.height.div_ceil(self.side * self.down)
    }

    pub fn mcus(&self) -> usize {
        self.mcu_columns() * self.mcu_rows()
    }

    pub fn mcu_blocks(&self) -> usize {
        self.across * self.down + self.components - 1
    }

    /// The component that the `block`th block of an MCU belongs to.
    pub fn component_of(&self, block: usize) -> usize {
        (block + 1).saturating_sub(self.across * self.down)
    }

    /// The blocks that `component` has across and down an MCU.
    pub fn sampling(&self, component: usize) -> (usize, usize) {
        if component == 0 { (self.across, self.down) } else { (1, 1) }
    }
}

/// One pass of entropy-coded data over the image. A sequential file has only one.
#[derive(Clone)]
pub struct Scan<'a> {
    /// The components that it codes, and the Huffman codes that it names for each, if defined.
    pub components: Range<usize>,
    pub dc: [Option<Definition<'a>>; 3],
    pub ac: [Option<Definition<'a>>; 3],
    /// The zigzag positions that it codes.
    pub band: Range<usize>,
    /// The low bits of each coefficient that it leaves to later scans.
    pub shift: u8,
    /// Whether it adds one bit to what an earlier scan coded.
    pub refines: bool,
    /// MCUs in a restart interval, or blocks if it codes one component. A scan without restart
    /// markers is a single interval.
    pub interval: usize,
    /// Everything after the scan header.
    pub data: &'a [u8],
}

/// The segments met so far.
#[derive(Default)]
pub struct Segments<'a> {
    frame: Option<&'a [u8]>,
    progressive: bool,
    quantizers: [Option<Block>; 4],
    dc: [Option<Definition<'a>>; 4],
    ac: [Option<Definition<'a>>; 4],
    interval: usize,
    jfif: bool,
    adobe_transform: Option<u8>,
}

impl<'a> Segments<'a> {
    /// Reads up to the data of the first scan, for decoding at 1 / `reduction` of the size.
    pub fn parse(jpeg: &'a [u8], reduction: usize) -> Result<(Self, Header, Scan<'a>), Declined> {
        let mut rest = jpeg.strip_prefix(b"\xff\xd8").ok_or(Declined)?;
        let mut segments = Self::default();
        loop {
            match take_segment(&mut rest)? {
                (marker @ 0xc0..=0xc2, body) => {
                    require(segments.frame.replace(body).is_none())?;
                    segments.progressive = marker == 0xc2;
                }
                (0xc4, body) => segments.read_huffman(body)?,
                (0xda, body) => {
                    let header = segments.header(reduction)?;
                    let scan = segments.scan(&header, body, rest)?;
                    return Ok((segments, header, scan));
                }
                (0xdb, body) => segments.read_quantizers(body)?,
                (0xdd, &[high, low]) => segments.interval = number(high, low),
                (marker @ (0xe0..=0xef | 0xfe), body) => segments.read_metadata(marker, body)?,
                _ => return Err(Declined),
            }
        }
    }

    /// Reads on from the end of a scan's data. `None` is the end of the image.
    pub fn next_scan(
        &mut self,
        header: &Header,
        mut rest: &'a [u8],
    ) -> Result<Option<Scan<'a>>, Declined> {
        while !rest.starts_with(END_OF_IMAGE) {
            match take_segment(&mut rest)? {
                (0xc4, body) => self.read_huffman(body)?,
                (0xda, body) => return self.scan(header, body, rest).map(Some),
                (0xdd, &[high, low]) => self.interval = number(high, low),
                _ => return Err(Declined),
            }
        }
        Ok(None)
    }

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

    fn header(&self, reduction: usize) -> Result<Header, Declined> {
        let Some(&[8, h1, h0, w1, w0, count @ (1 | 3), ref described @ ..]) = self.frame else {
            return Err(Declined);
        };
        let (width, height, components) = (number(w1, w0), number(h1, h0), usize::from(count));
        require(width > 0 && height > 0 && described.len() == 3 * components)?;
        require(matches!(reduction, 1 | 2 | 4 | 8))?;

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

        let (mut ids, mut quantizers) = ([0; 3], [Block::ZERO; 3]);
        for (component, &[id, _, quantizer]) in described.as_chunks().0.iter().enumerate() {
            let quantizer = self.quantizers.get(usize::from(quantizer)).ok_or(Declined)?;
            (ids[component], quantizers[component]) = (id, quantizer.ok_or(Declined)?);
        }
        Ok(Header {
            width: width.div_ceil(reduction),
            height: height.div_ceil(reduction),
            side: 8 / reduction,
            across,
            down,
            components,
            quantizers,
            progressive: self.progressive,
            ids,
        })
    }

    fn scan(&self, header: &Header, body: &[u8], data: &'a [u8]) -> Result<Scan<'a>, Declined> {
        let &[count @ 1..=3, ref selected @ .., first, last, shifts] = body else {
            return Err(Declined);
        };
        require(selected.len() == 2 * usize::from(count) && first <= last && last < 64)?;
        let (earlier_shift, shift) = (shifts >> 4, shifts & 15);
        require(earlier_shift == 0 || earlier_shift == shift + 1)?;

        let ids = &header.ids[..header.components];
        let start = ids.iter().position(|&id| id == selected[0]).ok_or(Declined)?;
        let components = start..start + usize::from(count);
        let (mut dc, mut ac) = ([None; 3], [None; 3]);
        for (component, &[id, tables]) in components.clone().zip(selected.as_chunks().0) {
            require(ids.get(component) == Some(&id))?;
            dc[component] = *self.dc.get(usize::from(tables >> 4)).ok_or(Declined)?;
            ac[component] = *self.ac.get(usize::from(tables & 15)).ok_or(Declined)?;
        }
        Ok(Scan {
            components,
            dc,
            ac,
            band: first.into()..usize::from(last) + 1,
            shift,
            refines: earlier_shift != 0,
            interval: match self.interval {
                0 => header.mcus() * header.mcu_blocks(),
                interval => interval,
            },
            data,
        })
    }
}

/// The marker and the body of the next segment.
fn take_segment<'a>(rest: &mut &'a [u8]) -> Result<(u8, &'a [u8]), Declined> {
    // Any number of fill bytes may precede a marker.
    while rest.starts_with(b"\xff\xff") {
        *rest = &rest[1..];
    }
    let &[0xff, marker, high, low] = take(rest, 4)? else { return Err(Declined) };
    Ok((marker, take(rest, number(high, low).checked_sub(2).ok_or(Declined)?)?))
}

fn take<'a>(bytes: &mut &'a [u8], count: usize) -> Result<&'a [u8], Declined> {
    bytes.split_off(..count).ok_or(Declined)
}

fn number(high: u8, low: u8) -> usize {
    usize::from(u16::from_be_bytes([high, low]))
}
