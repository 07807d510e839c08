//! Noticing that one path covers both training and evaluation data.

use std::{collections::BTreeMap, ops::Range};

use forebay_plan::{File, Source};
use forebay_storage::{absolute, roots};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Split {
    Train,
    Validation,
    Test,
}

/// The first word of a path that names a split, and where it lies.
fn find_split(path: &str) -> Option<(Split, Range<usize>)> {
    let mut start = 0;
    // Bytes of other alphabets count as letters, so that a word is never cut within a character.
    for word in path.as_bytes().split(|byte| byte.is_ascii() && !byte.is_ascii_alphabetic()) {
        let is =
            |names: &[&str]| names.iter().any(|name| name.as_bytes().eq_ignore_ascii_case(word));
        let place = start..start + word.len();
        start = place.end + 1;
        if is(&["train", "training"]) {
            return Some((Split::Train, place));
        } else if is(&["val", "valid", "validation", "dev", "eval"]) {
            return Some((Split::Validation, place));
        } else if is(&["test", "testing"]) {
            return Some((Split::Test, place));
        }
    }
    None
}

/// A file's path below the source's root, with the word in it that names its split.
struct Member<'a> {
    path: &'a str,
    word: Range<usize>,
}

impl Member<'_> {
    /// Whether its top folder is named by the split alone, as `train` and `val2017` are.
    fn has_own_folder(&self) -> bool {
        let after = self.path[self.word.end..].trim_start_matches(|c: char| c.is_ascii_digit());
        self.word.start == 0 && after.starts_with('/')
    }
}

/// Several splits that one path has matched.
#[derive(Clone, Debug)]
pub(crate) struct Splits {
    /// As the files spell them.
    names: Vec<String>,
    /// A path for the first of them alone, which is the training split if there is one.
    pub first: String,
}

impl Splits {
    pub fn find(source: &Source, files: &[File]) -> Option<Self> {
        // Several paths, braces, or a split's name among the wildcards are the user's own choice.
        let [path] = &source.paths[..] else { return None };
        let root = roots(path).ok()?.pop()?;
        let pattern = absolute(path).ok()?;
        if path.contains('{') || pattern.strip_prefix(&root).and_then(find_split).is_some() {
            return None;
        }
        let mut splits = BTreeMap::<Split, Vec<Member>>::new();
        for path in files.iter().filter_map(|file| file.url.strip_prefix(&root)) {
            if let Some((split, word)) = find_split(path) {
                splits.entry(split).or_default().push(Member { path, word });
            }
        }
        // Among many classes, a `bullet_train` and a `test_tube` are no splits.
        let is_by_chance = source.format.has_one_record_per_file()
            && splits.values().map(Vec::len).sum::<usize>() < files.len()
            && splits.values().filter(|own| own.iter().any(Member::has_own_folder)).count() < 2;
        if splits.len() < 2 || is_by_chance {
            return None;
        }
        let name = |members: &Vec<Member>| members[0].path[members[0].word.clone()].to_owned();
        let first = root + &pattern_for(splits.values().next()?);
        Some(Self { names: splits.values().map(name).collect(), first })
    }

    pub fn warning(&self) -> String {
        format!(
            "the path holds the splits {}, which are read as one; name one, as in {:?}, or list \
             each that is meant",
            self.names.join(", "),
            self.first
        )
    }
}

/// A pattern for the files of one split. It follows the first of them down to the folder or the
/// file that names the split, with a wildcard wherever the others differ.
fn pattern_for(members: &[Member]) -> String {
    let Member { path, word } = &members[0];
    let last = path[..word.start].matches('/').count();
    let mut parts = Vec::new();
    for (depth, part) in path.split('/').take(last + 1).enumerate() {
        let holds_for_all = |test: &dyn Fn(&str) -> bool| {
            members.iter().all(|member| member.path.split('/').nth(depth).is_some_and(test))
        };
        parts.push(if holds_for_all(&|own| own == part) {
            part.to_owned()
        } else if depth < last {
            "*".to_owned()
        } else {
            let start = path[..word.end].rsplit('/').next().unwrap_or_default();
            let extension = part.rfind('.').map_or("", |dot| &part[dot..]);
            let has_start = holds_for_all(&|own| own.starts_with(start));
            let has_extension = holds_for_all(&|own| own.ends_with(extension));
            let start =
                if has_start { start.to_owned() } else { format!("*{}", &path[word.clone()]) };
            format!("{start}*{}", if has_extension { extension } else { "" })
        });
    }
    parts.join("/")
}
