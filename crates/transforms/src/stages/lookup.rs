//! `lookup`: replaces each string or integer with its position in a vocabulary.

use std::{
    hash::BuildHasher,
    sync::{Arc, OnceLock},
};

use forebay_plan::{
    Asset, Error, Result,
    stages::{self, Vocabulary},
};
use hashbrown::{DefaultHashBuilder, HashTable, hash_table::Entry};

use crate::{
    args::ensure,
    ids::{self, Ids},
    op::Op,
    scope::Scope,
};

/// A list is part of the pipeline, which is parsed and checked many times.
const MAX_LISTED: usize = 100_000;

pub(super) fn plan(
    stage: stages::Lookup,
    file: Option<&Arc<Asset>>,
    scope: &mut Scope,
) -> Result<Op> {
    let listed = match stage.vocabulary {
        Vocabulary::File(_) => None,
        Vocabulary::Words(words) => Some(words),
        Vocabulary::Numbers(numbers) => Some(numbers.iter().map(i64::to_string).collect()),
    };
    let mut lookup = Lookup { file: file.cloned(), words: OnceLock::new(), default: stage.default };
    if let Some(listed) = listed {
        let remedy = "give the path of a file with one on each line";
        let problem = format!("a list may have {MAX_LISTED} values at most; {remedy}");
        ensure(listed.len() <= MAX_LISTED, &problem)?;
        lookup.words = Words::new(listed.iter().map(String::as_str))?.into();
    }
    ids::plan(scope, stage.field, lookup)
}

/// Refuses a vocabulary file that has no lines, or one line twice.
pub fn check_vocabulary(file: &Asset) -> Result<()> {
    Words::of_file(file).map(drop)
}

struct Lookup {
    file: Option<Arc<Asset>>,
    /// A file may have millions, so only a process that makes batches takes them in.
    words: OnceLock<Words>,
    default: Option<i64>,
}

impl Ids for Lookup {
    #[inline]
    fn id(&self, text: &[u8]) -> Result<i64, String> {
        let words = self.words.get_or_init(|| {
            let file = self.file.as_deref().expect("the file is read when the job opens");
            Words::of_file(file).expect("and checked then")
        });
        words.position(text).or(self.default).ok_or_else(|| {
            let shown = String::from_utf8_lossy(&text[..text.len().min(64)]);
            format!("{shown:?} is not in the vocabulary; add it, or pass default=")
        })
    }
}

/// The values of a vocabulary, side by side.
struct Words {
    text: Vec<u8>,
    table: HashTable<Word>,
    hasher: DefaultHashBuilder,
}

struct Word {
    ends: Ends,
    start: u32,
    len: u32,
    position: u32,
}

impl Word {
    fn of<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        &text[self.start as usize..][..self.len as usize]
    }

    #[inline]
    fn is(&self, value: &[u8], ends: Ends, text: &[u8]) -> bool {
        (self.ends, self.len as usize) == (ends, value.len())
            && (value.len() <= size_of::<Ends>() || self.of(text) == value)
    }
}

/// A value's first and last bytes. They are all of a short one, whose text then need not be loaded.
type Ends = [u64; 2];

#[inline]
fn ends_of(value: &[u8]) -> Ends {
    if let (Some(first), Some(last)) = (value.first_chunk(), value.last_chunk()) {
        return [*first, *last].map(u64::from_le_bytes);
    }
    [value.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)), 0]
}

impl Words {
    fn of_file(file: &Asset) -> Result<Self> {
        Self::new(file.files().values().flat_map(|text| text.lines()))
    }

    fn new<'a>(values: impl Iterator<Item = &'a str> + Clone) -> Result<Self> {
        let mut table = HashTable::with_capacity(values.clone().count());
        let (mut text, hasher) = (Vec::new(), DefaultHashBuilder::default());
        for (position, value) in (0..).zip(values) {
            let start = text.len() as u32;
            text.extend_from_slice(value.as_bytes());
            let ends = ends_of(value.as_bytes());
            let word = Word { ends, start, len: value.len() as u32, position };
            let hash = |word: &Word| hasher.hash_one(word.of(&text));
            match table.entry(hash(&word), |other| other.is(value.as_bytes(), ends, &text), hash) {
                Entry::Vacant(slot) => drop(slot.insert(word)),
                Entry::Occupied(first) => {
                    return Err(Error::pipeline(format!(
                        "the vocabulary has {value:?} twice, for the ids {} and {position}; keep one",
                        first.get().position
                    )));
                }
            }
        }
        ensure(!table.is_empty(), "the vocabulary is empty")?;
        Ok(Self { text, table, hasher })
    }

    #[inline]
    fn position(&self, value: &[u8]) -> Option<i64> {
        let (hash, ends) = (self.hasher.hash_one(value), ends_of(value));
        let word = self.table.find(hash, |word| word.is(value, ends, &self.text));
        word.map(|word| word.position.into())
    }
}
