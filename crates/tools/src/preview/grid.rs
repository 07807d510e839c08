//! Lays out pictures and their captions, and encodes the result.

use font8x8::{BASIC_FONTS, GREEK_FONTS, HIRAGANA_FONTS, LATIN_FONTS, UnicodeFonts};
use forebay_image::Size;
use forebay_plan::{Error, Result};

use super::picture::Picture;
use crate::text::{escape, visible};

const GAP: usize = 8;
const GLYPH: usize = 8;
const LINE: usize = 12;
/// Room for a label under even a narrow picture.
const MIN_WIDTH: usize = 20 * GLYPH;
const PAPER: u8 = 255;
const INK: [u8; 3] = [24; 3];

/// One record: its pictures side by side, with lines of text below.
pub(super) struct Tile {
    pub pictures: Vec<Picture>,
    pub captions: Vec<String>,
}

/// The grid as a PNG file. Its `Description` has the captions in full, a line for each tile.
pub(super) fn png(tiles: &[Tile]) -> Result<Vec<u8>> {
    let most = |measure: fn(&Tile) -> usize| tiles.iter().map(measure).max().unwrap_or(0);
    let tile_width = most(|tile| tile.pictures.iter().map(|p| p.size.width).sum()).max(MIN_WIDTH);
    let picture_height =
        most(|tile| tile.pictures.iter().map(|p| p.size.height).max().unwrap_or(0));
    let tile_height = picture_height + LINE * most(|tile| tile.captions.len());
    let columns = (tiles.len() as f64).sqrt().ceil() as usize;
    let height = GAP + tiles.len().div_ceil(columns) * (tile_height + GAP);
    let size = Size { height, width: GAP + columns * (tile_width + GAP) };
    let size =
        size.checked().map_err(|_| Error::pipeline("the grid is too large; lower --count"))?;

    let mut canvas = vec![PAPER; 3 * size.pixels()];
    let mut paint = |y: usize, x: usize, pixels: &[u8]| {
        canvas[3 * (y * size.width + x)..][..pixels.len()].copy_from_slice(pixels);
    };
    for (index, Tile { pictures, captions }) in tiles.iter().enumerate() {
        let top = GAP + index / columns * (tile_height + GAP);
        let left = GAP + index % columns * (tile_width + GAP);
        let mut x = left;
        for Picture { size, pixels, .. } in pictures {
            for (row, y) in pixels.chunks(3 * size.width).zip(top..) {
                paint(y, x, row);
            }
            x += size.width;
        }
        for (line, caption) in captions.iter().enumerate() {
            let top = top + picture_height + line * LINE + (LINE - GLYPH);
            for (column, rows) in glyphs(caption, tile_width / GLYPH).into_iter().enumerate() {
                let dots = (0..GLYPH).flat_map(|y| (0..GLYPH).map(move |x| (y, x)));
                for (y, x) in dots.filter(|&(y, x)| rows[y] >> x & 1 == 1) {
                    paint(top + y, left + column * GLYPH + x, &INK);
                }
            }
        }
    }

    let lines: Vec<_> = tiles.iter().map(|tile| visible(&tile.captions.join("; "))).collect();
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, size.width as u32, size.height as u32);
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    let encode = || {
        encoder.add_itxt_chunk("Description".into(), lines.join("\n"))?;
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&canvas).and_then(|()| writer.finish())
    };
    encode().map_err(|error| Error::internal(error.to_string()))?;
    Ok(file)
}

/// At most `room` glyphs. A character that the font lacks is spelled out as its escape.
fn glyphs(text: &str, room: usize) -> Vec<[u8; GLYPH]> {
    let glyph = |c: char| {
        let beyond = || LATIN_FONTS.get(c).or(GREEK_FONTS.get(c)).or(HIRAGANA_FONTS.get(c));
        BASIC_FONTS.get(c).or_else(beyond)
    };
    let spell = |c: char| if glyph(c).is_some() { c.to_string() } else { escape(c) };
    let mut shown: Vec<_> = visible(text).chars().map(spell).collect::<String>().chars().collect();
    if shown.len() > room {
        shown.truncate(room - 2);
        shown.extend(['.'; 2]);
    }
    shown.into_iter().filter_map(glyph).collect()
}
