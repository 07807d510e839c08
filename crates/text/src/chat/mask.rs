//! Finds the tokens that overlap spans of a text.
//!
//! The library gives no offsets, and a normalizer may change a text's length. So positions are compared in the text
//! that the tokens spell: a position there is the total width of the tokens of everything before it.

use std::ops::Range;

use crate::Tokenizer;

/// For each of a text's ids, 1 if it overlaps one of the spans, which are in order and apart.
pub(super) fn overlapping(
    tokenizer: &Tokenizer,
    text: &str,
    ids: &[i32],
    spans: &[Range<usize>],
) -> Result<Vec<u8>, String> {
    if spans.is_empty() {
        return Ok(vec![0; ids.len()]);
    }
    let mut ruler = Ruler::new(tokenizer, text);
    let mut spelled_spans = Vec::with_capacity(spans.len());
    for span in spans {
        spelled_spans.push(ruler.spelled_position(span.start)?..ruler.spelled_position(span.end)?);
    }

    let mut mask = Vec::with_capacity(ids.len());
    let mut remaining = spelled_spans.iter().peekable();
    let mut start = 0;
    for &id in ids {
        let end = start + tokenizer.width_of(id);
        while remaining.next_if(|span| span.end <= start).is_some() {}
        mask.push(u8::from(remaining.peek().is_some_and(|span| span.start < end)));
        start = end;
    }
    if ruler.spelled_position(text.len())? != start {
        return Err("cannot tell which tokens the assistant says, since the tokenizer reads the parts of this chat \
            differently from the whole; turn off single_word on its added tokens"
            .to_owned());
    }
    Ok(mask)
}

/// Converts ascending positions. Tokenising starts afresh at each added token, so it goes back only to the last one.
struct Ruler<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a str,
    added_tokens: Vec<Range<usize>>,
    /// The start of the text or of an added token, and its spelled position.
    anchor: (usize, usize),
    ids: Vec<i32>,
}

impl<'a> Ruler<'a> {
    fn new(tokenizer: &'a Tokenizer, text: &'a str) -> Self {
        Self {
            tokenizer,
            text,
            added_tokens: tokenizer.added_tokens_in(text),
            anchor: (0, 0),
            ids: Vec::new(),
        }
    }

    fn spelled_position(&mut self, position: usize) -> Result<usize, String> {
        let begun = self.added_tokens.partition_point(|token| token.start <= position);
        if let Some(token) = self.added_tokens[..begun].last().cloned() {
            self.anchor = (token.start, self.measure_to(token.start)?);
            if token.start < position && position < token.end {
                // Any position inside the token will do, and a part of its text would be spelled differently.
                return Ok(self.anchor.1 + 1);
            }
        }
        self.measure_to(position)
    }

    fn measure_to(&mut self, position: usize) -> Result<usize, String> {
        let (anchor, spelled_anchor) = self.anchor;
        self.ids.clear();
        self.tokenizer.encode(&self.text[anchor..position], false, None, &mut self.ids)?;
        Ok(spelled_anchor + self.ids.iter().map(|&id| self.tokenizer.width_of(id)).sum::<usize>())
    }
}
