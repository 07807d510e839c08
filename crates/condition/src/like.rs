//! `LIKE` patterns, matched in one pass over the text.
//!
//! A pattern is cut at each `%`. The first piece has to begin the text and the last has to end it.
//! The others are each taken where they first occur, which leaves the most text for the rest.

use std::borrow::Cow;

use memchr::memmem::Finder;

/// A search for a piece with `_` keeps one bit for each of its bytes.
const MAX_WILDCARD_PIECE_BYTES: usize = u128::BITS as usize;

/// A run of a pattern without `%`: its bytes, with `None` for `_`.
type Piece = Vec<Option<u8>>;

#[derive(Debug)]
pub(crate) struct Pattern {
    first: Piece,
    middle: Vec<Search>,
    /// `None` if the pattern has no `%`.
    last: Option<Piece>,
    ignores_case: bool,
}

impl Pattern {
    pub fn new(text: &str, escape: Option<char>, ignores_case: bool) -> Result<Self, String> {
        let (mut pieces, mut piece) = (Vec::new(), Piece::new());
        let mut characters = text.chars();
        while let Some(character) = characters.next() {
            let plain = match character {
                _ if Some(character) == escape => {
                    characters.next().ok_or("the pattern ends with its escape character")?
                }
                '%' => {
                    pieces.push(std::mem::take(&mut piece));
                    continue;
                }
                '_' => {
                    piece.push(None);
                    continue;
                }
                _ => character,
            };
            let plain = if ignores_case { fold_character(plain) } else { plain };
            piece.extend(plain.encode_utf8(&mut [0; 4]).bytes().map(Some));
        }
        let mut pieces = pieces.into_iter();
        let Some(first) = pieces.next() else {
            return Ok(Self { first: piece, middle: Vec::new(), last: None, ignores_case });
        };
        let middle = pieces.filter(|piece| !piece.is_empty()).map(|piece| Search::new(&piece));
        let middle = middle.collect::<Result<_, _>>()?;
        Ok(Self { first, middle, last: Some(piece), ignores_case })
    }

    /// With `is_utf8` a `_` stands for a character, and otherwise for a byte.
    pub fn matches(&self, text: &[u8], is_utf8: bool) -> bool {
        let text = if self.ignores_case { Cow::Owned(fold(text)) } else { Cow::Borrowed(text) };
        let Some(rest) = strip_start(&text, &self.first, is_utf8) else { return false };
        let Some(last) = &self.last else { return rest.is_empty() };
        let Some(mut rest) = strip_end(rest, last, is_utf8) else { return false };
        for search in &self.middle {
            match search.text_after(rest, is_utf8) {
                Some(after) => rest = after,
                None => return false,
            }
        }
        true
    }
}

/// Finds a piece that lies between two `%`.
#[derive(Debug)]
enum Search {
    Plain(Box<Finder<'static>>),
    /// The shift-and algorithm. Bit `i` of a mask stands for the piece's byte `i`.
    Wildcards {
        /// For each byte value, the index of its mask.
        mask_indexes: Box<[u8; 256]>,
        /// Where a byte value occurs. The first mask is for those that do not.
        masks: Vec<u128>,
        /// Where the `_` are.
        wildcards: u128,
        len: usize,
    },
}

impl Search {
    fn new(piece: &Piece) -> Result<Self, String> {
        if let Some(bytes) = piece.iter().copied().collect::<Option<Vec<u8>>>() {
            return Ok(Self::Plain(Box::new(Finder::new(&bytes).into_owned())));
        }
        if piece.len() > MAX_WILDCARD_PIECE_BYTES {
            return Err(format!(
                "a part of the pattern between two % has a _ and is over \
                 {MAX_WILDCARD_PIECE_BYTES} bytes long; shorten it, or use contains for plain text"
            ));
        }
        let (mut mask_indexes, mut masks, mut wildcards) = (Box::new([0; 256]), vec![0], 0);
        for (position, byte) in piece.iter().enumerate() {
            let Some(byte) = byte else {
                wildcards |= 1 << position;
                continue;
            };
            let index = &mut mask_indexes[usize::from(*byte)];
            if *index == 0 {
                *index = masks.len() as u8;
                masks.push(0);
            }
            masks[usize::from(*index)] |= 1 << position;
        }
        Ok(Self::Wildcards { mask_indexes, masks, wildcards, len: piece.len() })
    }

    /// What follows the first occurrence.
    fn text_after<'a>(&self, text: &'a [u8], is_utf8: bool) -> Option<&'a [u8]> {
        match self {
            Self::Plain(finder) => Some(&text[finder.find(text)? + finder.needle().len()..]),
            Self::Wildcards { mask_indexes, masks, wildcards, len } => {
                // Bit `i` is set if the text so far ends with the piece's bytes up to `i`.
                let mut matched = 0u128;
                for (position, &byte) in text.iter().enumerate() {
                    let mask = masks[usize::from(mask_indexes[usize::from(byte)])];
                    let advanced = matched << 1 | 1;
                    // A `_` takes the first byte of a character, and stays for the others.
                    let wild = if is_utf8 && is_continuation(byte) { matched } else { advanced };
                    matched = advanced & mask | wild & wildcards;
                    if matched >> (len - 1) & 1 == 1 {
                        return Some(skip_continuation(&text[position + 1..], is_utf8));
                    }
                }
                None
            }
        }
    }
}

/// Whether a byte of UTF-8 is not the first of its character.
pub(crate) fn is_continuation(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

fn skip_continuation(text: &[u8], is_utf8: bool) -> &[u8] {
    &text[text.iter().take_while(|&&byte| is_utf8 && is_continuation(byte)).count()..]
}

fn strip_start<'a>(mut text: &'a [u8], piece: &Piece, is_utf8: bool) -> Option<&'a [u8]> {
    for wanted in piece {
        text = match wanted {
            Some(byte) => text.strip_prefix(&[*byte])?,
            None => skip_continuation(text.get(1..)?, is_utf8),
        };
    }
    Some(text)
}

fn strip_end<'a>(mut text: &'a [u8], piece: &Piece, is_utf8: bool) -> Option<&'a [u8]> {
    for wanted in piece.iter().rev() {
        text = match wanted {
            Some(byte) => text.strip_suffix(&[*byte])?,
            None => &text[..text.iter().rposition(|&byte| !is_utf8 || !is_continuation(byte))?],
        };
    }
    Some(text)
}

/// The one character that stands for all cases of this one.
fn fold_character(character: char) -> char {
    match character {
        // Greek has a second small sigma, for the end of a word.
        'ς' => 'σ',
        _ => character.to_lowercase().next().unwrap_or(character),
    }
}

fn fold(text: &[u8]) -> Vec<u8> {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    let mut folded = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        folded.extend(chunk.valid().chars().map(fold_character).collect::<String>().bytes());
        folded.extend(chunk.invalid());
    }
    folded
}
