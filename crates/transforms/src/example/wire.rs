//! The protobuf encoding of an Example, read the general way.
//!
//! An Example's field 1 is `Features`, as is a SequenceExample's. Its field 1 repeats map entries
//! of a key (1) and a `Feature` (2). That has one list, of bytes (1), floats (2) or integers (3),
//! whose field 1 holds the values, packed or not.
//!
//! A SequenceExample's field 2 is a map of the same form, whose values repeat `Feature` in field 1.

use std::ops::Range;

use forebay_plan::DType;

/// The bytes are not the message that they should be.
#[derive(Clone, Copy, Debug)]
pub(super) struct Malformed;

pub(super) const MALFORMED: &str = "the record is not a valid tf.train.Example";

/// The kinds of list, with their field numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bytes = 1,
    Float = 2,
    Int = 3,
}

impl Kind {
    pub fn dtype(self) -> DType {
        match self {
            Self::Bytes => DType::Bytes,
            Self::Float => DType::F32,
            Self::Int => DType::I64,
        }
    }
}

/// A field's value.
pub(super) enum Wire<'a> {
    Varint(Reader<'a>),
    Fixed32(Reader<'a>),
    Fixed64,
    Delimited(Reader<'a>),
}

/// The unread part of a message. It keeps its offset in the buffer, so that values can be views.
#[derive(Clone, Copy, Default)]
pub(super) struct Reader<'a> {
    pub buffer: &'a [u8],
    pub at: usize,
    pub end: usize,
}

impl<'a> Reader<'a> {
    pub fn new(buffer: &'a [u8], range: Range<usize>) -> Self {
        Self { buffer, at: range.start, end: range.end }
    }

    pub fn bytes(&self) -> &'a [u8] {
        &self.buffer[self.at..self.end]
    }

    pub fn is_empty(&self) -> bool {
        self.at >= self.end
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u64, Malformed> {
        let mut value = 0;
        for (index, &byte) in self.bytes().iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.at += index + 1;
                return Ok(value);
            }
        }
        Err(Malformed)
    }

    /// Reads as many varints as `out` has room for.
    ///
    /// Their ends are found 64 bytes at a time, so that no branch depends on a value's length.
    pub fn varints(mut self, out: &mut [[u8; 8]]) -> Result<(), Malformed> {
        let mut slots = out.iter_mut();
        while slots.len() >= 8
            && let Some(block) = self.buffer[self.at..].first_chunk::<80>()
        {
            let mut ends = block.as_chunks().0[..8].iter().rfold(0, |ends, word| {
                let flags = !u64::from_le_bytes(*word) & HIGH_BITS;
                ends << 8 | flags.wrapping_mul(0x0002_0408_1020_4081) >> 56
            });
            let mut start = 0;
            for slot in slots.by_ref().take(ends.count_ones() as usize) {
                let end = ends.trailing_zeros() as usize + 1;
                let (len, first) = (end - start, word(block, start & 63));
                *slot = u64::to_le_bytes(match len {
                    ..=8 => join_sevens(first & u64::MAX >> (64 - 8 * len)),
                    9 => join_sevens(first) | u64::from(block[(start & 63) + 8]) << 56,
                    10 => join_sevens(first) | join_sevens(word(block, (start & 63) + 8)) << 56,
                    _ => return Err(Malformed),
                });
                (start, ends) = (end, ends & (ends - 1));
            }
            if start == 0 {
                return Err(Malformed);
            }
            self.at += start;
        }
        slots.try_for_each(|slot| self.varint().map(|value| *slot = value.to_le_bytes()))
    }

    #[inline]
    fn take(&mut self, len: u64) -> Result<Self, Malformed> {
        if len > (self.end - self.at) as u64 {
            return Err(Malformed);
        }
        let taken = Self { end: self.at + len as usize, ..*self };
        self.at = taken.end;
        Ok(taken)
    }

    /// The next field's number and value.
    #[inline(always)]
    pub fn field(&mut self) -> Result<Option<(u64, Wire<'a>)>, Malformed> {
        if self.is_empty() {
            return Ok(None);
        }
        let tag = self.varint()?;
        let value = match tag & 7 {
            _ if tag < 8 => return Err(Malformed),
            0 => {
                let start = *self;
                self.varint().map(|_| Wire::Varint(Self { end: self.at, ..start }))?
            }
            1 => self.take(8).map(|_| Wire::Fixed64)?,
            2 => Wire::Delimited(self.varint().and_then(|len| self.take(len))?),
            5 => Wire::Fixed32(self.take(4)?),
            _ => return Err(Malformed),
        };
        Ok(Some((tag >> 3, value)))
    }

    /// The next message in field 1, passing over other fields.
    #[inline(always)]
    pub fn message(&mut self) -> Result<Option<Self>, Malformed> {
        loop {
            match self.field()? {
                Some((1, Wire::Delimited(message))) => return Ok(Some(message)),
                Some((1, _)) => return Err(Malformed),
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    /// Reads this as a map entry: its key and its `Feature`.
    #[inline]
    pub fn entry(mut self) -> Result<(&'a [u8], Self), Malformed> {
        let (mut key, mut feature) = (&[][..], Self { at: self.end, ..self });
        while let Some(field) = self.field()? {
            match field {
                (1, Wire::Delimited(value)) => key = value.bytes(),
                (2, Wire::Delimited(value)) => feature = value,
                (1 | 2, _) => return Err(Malformed),
                _ => {}
            }
        }
        Ok((key, feature))
    }

    /// Reads this as a `Feature`, which may have no kind.
    #[inline]
    pub fn list(mut self) -> Result<Option<List<'a>>, Malformed> {
        let mut found: Option<List> = None;
        loop {
            let fields = self;
            let kind = match self.field()? {
                None => return Ok(found),
                Some((1, Wire::Delimited(_))) => Kind::Bytes,
                Some((2, Wire::Delimited(_))) => Kind::Float,
                Some((3, Wire::Delimited(_))) => Kind::Int,
                Some((1..=3, _)) => return Err(Malformed),
                Some(_) => continue,
            };
            // Lists of one kind are joined, and another kind replaces them.
            if found.is_none_or(|list| list.kind != kind) {
                found = Some(List { kind, fields });
            }
        }
    }
}

/// The values of a `Feature`.
#[derive(Clone, Copy)]
pub(super) struct List<'a> {
    pub kind: Kind,
    fields: Reader<'a>,
}

/// Some values of a [`List`].
pub(super) enum Run<'a> {
    Bytes(Range<usize>),
    /// Any number of little-endian floats.
    Floats(&'a [u8]),
    /// This many varints, each of which ends within the reader.
    Ints(Reader<'a>, usize),
}

impl Run<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(_) => 1,
            Self::Floats(floats) => floats.len() / 4,
            Self::Ints(_, count) => *count,
        }
    }
}

impl<'a> List<'a> {
    /// Hands over the values in order, and counts them.
    #[inline]
    pub fn for_each(
        mut self,
        mut take: impl FnMut(Run<'a>) -> Result<(), Malformed>,
    ) -> Result<usize, Malformed> {
        let mut count = 0;
        while let Some((number, value)) = self.fields.field()? {
            let (1..=3, Wire::Delimited(mut list)) = (number, value) else { continue };
            while let Some((number, value)) = list.field()? {
                match (self.kind, value) {
                    _ if number != 1 => {}
                    (Kind::Bytes, Wire::Delimited(value)) => {
                        take(Run::Bytes(value.at..value.end))?;
                        count += 1;
                    }
                    (Kind::Float, Wire::Delimited(floats) | Wire::Fixed32(floats))
                        if floats.bytes().len() % 4 == 0 =>
                    {
                        take(Run::Floats(floats.bytes()))?;
                        count += floats.bytes().len() / 4;
                    }
                    (Kind::Int, Wire::Delimited(ints) | Wire::Varint(ints))
                        if ints.bytes().last() < Some(&0x80) =>
                    {
                        let ends = ints.bytes().iter().filter(|&&byte| byte < 0x80).count();
                        take(Run::Ints(ints, ends))?;
                        count += ends;
                    }
                    _ => return Err(Malformed),
                }
            }
        }
        Ok(count)
    }
}

/// Every key of an Example, with its `Feature`.
pub(super) fn entries(mut record: Reader<'_>) -> Result<Vec<(&[u8], Reader<'_>)>, Malformed> {
    let mut entries = Vec::new();
    while let Some(mut features) = record.message()? {
        while let Some(entry) = features.message()? {
            entries.push(entry.entry()?);
        }
    }
    Ok(entries)
}

/// Every key among the feature lists of a SequenceExample, with its `FeatureList`.
pub(super) fn feature_lists(mut record: Reader<'_>) -> Result<Vec<(&[u8], Reader<'_>)>, Malformed> {
    let mut entries = Vec::new();
    while let Some(field) = record.field()? {
        let (2, Wire::Delimited(mut lists)) = field else { continue };
        while let Some(entry) = lists.message()? {
            entries.push(entry.entry()?);
        }
    }
    Ok(entries)
}

/// The bit of each byte that says that a varint goes on.
pub(super) const HIGH_BITS: u64 = 0x8080_8080_8080_8080;

#[inline(always)]
pub(super) fn word<const N: usize>(bytes: &[u8; N], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().expect("a word is eight bytes"))
}

/// Packs the low seven bits of each byte.
#[inline(always)]
pub(super) fn join_sevens(x: u64) -> u64 {
    let x = x & 0x007f_007f_007f_007f | (x & 0x7f00_7f00_7f00_7f00) >> 1;
    let x = x & 0x0000_3fff_0000_3fff | (x & 0x3fff_0000_3fff_0000) >> 2;
    x & 0x0fff_ffff | (x >> 32) << 28
}
