//! Wildcards and braces in patterns.

use forebay_plan::{Error, Result};

/// The most files in one data set.
pub const MAX_FILES: usize = 20_000_000;
/// The most names that the braces of one pattern may stand for.
const MAX_EXPANSIONS: usize = 1_000_000;
/// The longest pattern.
const MAX_PATTERN_BYTES: usize = 8192;
const SPECIAL: [char; 4] = ['*', '?', '[', '{'];

pub(crate) fn check_count(files: usize) -> Result<()> {
    if files <= MAX_FILES {
        return Ok(());
    }
    Err(Error::pipeline(format!(
        "the paths match more than {MAX_FILES} files; join them into larger shards"
    )))
}

/// A pattern that matches only `text`.
pub fn escape(text: &str) -> String {
    text.chars().map(|c| if SPECIAL.contains(&c) { format!("[{c}]") } else { c.into() }).collect()
}

/// The plain path for a pattern from [`absolute`](crate::absolute) that has no wildcards of its own.
pub fn unescape(pattern: &str) -> String {
    let (mut text, mut rest) = (String::new(), pattern);
    while let Some(first) = rest.chars().next() {
        let (c, len) = escaped(rest).map_or((first, first.len_utf8()), |c| (c, 3));
        text.push(c);
        rest = &rest[len..];
    }
    text
}

/// The character that `text` begins with, if that is an escape.
fn escaped(text: &str) -> Option<char> {
    match text.as_bytes() {
        [b'[', c, b']', ..] if SPECIAL.contains(&char::from(*c)) => Some(char::from(*c)),
        _ => None,
    }
}

/// Whether `pattern` can match anything but its own unescaped text.
pub fn has_wildcard(mut pattern: &str) -> bool {
    while let Some(position) = pattern.find(['*', '?', '[']) {
        if escaped(&pattern[position..]).is_none() {
            return true;
        }
        pattern = &pattern[position + 3..];
    }
    false
}

/// Whether a name is hidden, or is left by an operating system, a job runner or Forebay itself.
pub(crate) fn is_litter(name: &str) -> bool {
    const NAMES: [&str; 12] = [
        "thumbs.db",
        "desktop.ini",
        "__macosx",
        "__pycache__",
        "@eadir",
        "lost+found",
        "$recycle.bin",
        "icon\r",
        "_success",
        "_temporary",
        "_metadata",
        "_common_metadata",
    ];
    name.starts_with('.')
        || name.ends_with(crate::OWN_SUFFIX)
        || name.ends_with("_$folder$")
        || name.ends_with(":Zone.Identifier")
        || NAMES.iter().any(|litter| litter.eq_ignore_ascii_case(name))
}

/// Whether a name matches one part of a pattern, or is that part's very text.
pub(crate) fn accepts(pattern: &str, name: &str) -> bool {
    matches(pattern, name) || unescape(pattern) == name
}

/// Whether one name matches one part of a pattern. Only a leading dot matches a hidden name.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    if is_litter(name) && !(pattern.starts_with('.') && name.starts_with('.')) {
        return false;
    }
    let (mut pattern, mut name) = (pattern, name);
    // The pattern after the latest star, and the part of the name that it was last tried on. A
    // mismatch goes back only to that star, which keeps this quadratic at worst.
    let mut star: Option<(&str, &str)> = None;
    loop {
        if let Some(rest) = pattern.strip_prefix('*') {
            pattern = rest;
            star = Some((rest, name));
            continue;
        }
        let Some(c) = name.chars().next() else { return pattern.is_empty() };
        if let Some(rest) = match_one(pattern, c) {
            pattern = rest;
            name = &name[c.len_utf8()..];
        } else if let Some((after, from)) = star {
            let mut from = from.chars();
            from.next();
            pattern = after;
            name = from.as_str();
            star = Some((pattern, name));
        } else {
            return false;
        }
    }
}

/// The rest of `pattern`, if its first item matches `c`.
fn match_one(pattern: &str, c: char) -> Option<&str> {
    let first = pattern.chars().next()?;
    let rest = &pattern[first.len_utf8()..];
    if first == '[' {
        let set = rest.strip_prefix(['!', '^']).unwrap_or(rest);
        if let Some((end, _)) = set.char_indices().skip(1).find(|&(_, c)| c == ']') {
            let (mut items, mut found) = (set[..end].chars(), false);
            while let Some(low) = items.next() {
                let is_range = items.as_str().len() > 1 && items.as_str().starts_with('-');
                let high = if is_range { items.nth(1)? } else { low };
                found |= (low..=high).contains(&c);
            }
            let is_negated = set.len() < rest.len();
            return (found != is_negated).then(|| &set[end + 1..]);
        }
    }
    (first == '?' || first == c).then_some(rest)
}

/// The patterns that `{000..127}` and `{a,b}` stand for. Other braces are plain text.
pub(crate) fn expand(pattern: &str) -> Result<Vec<String>> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(Error::pipeline(format!("a path is longer than {MAX_PATTERN_BYTES} bytes")));
    }
    let too_many = || {
        Error::pipeline(format!(
            "the braces in {pattern:?} stand for over {MAX_EXPANSIONS} names; use * instead"
        ))
    };
    let (mut groups, mut count) = (Vec::new(), 1usize);
    let (mut done, mut from) = (0, 0);
    while let Some(close) = pattern[from..].find('}').map(|offset| from + offset) {
        let open = pattern[from..close].rfind('{').map(|offset| from + offset);
        from = close + 1;
        let Some(open) = open else { continue };
        let inside = &pattern[open + 1..close];
        let choices: Vec<String> = if pattern[..open].ends_with('[') && inside.starts_with(']') {
            continue;
        } else if let Some((first, last, width)) = number_range(inside) {
            if first.abs_diff(last) >= MAX_EXPANSIONS as u64 {
                return Err(too_many());
            }
            (first.min(last)..=first.max(last)).map(|n| format!("{n:0width$}")).collect()
        } else if inside.contains(',') {
            inside.split(',').map(str::to_owned).collect()
        } else {
            continue;
        };
        count = count.saturating_mul(choices.len());
        if count > MAX_EXPANSIONS {
            return Err(too_many());
        }
        groups.push((&pattern[done..open], choices));
        done = from;
    }
    let name = |mut number: usize| {
        let mut name = String::new();
        for (before, choices) in &groups {
            name.push_str(before);
            name.push_str(&choices[number % choices.len()]);
            number /= choices.len();
        }
        name + &pattern[done..]
    };
    Ok((0..count).map(name).collect())
}

/// The ends of `007..12`, and the width to pad to.
fn number_range(text: &str) -> Option<(u64, u64, usize)> {
    let (first, last) = text.split_once("..")?;
    let padded = [first, last].iter().any(|end| end.len() > 1 && end.starts_with('0'));
    let width = if padded { first.len().max(last.len()) } else { 0 };
    Some((first.parse().ok()?, last.parse().ok()?, width))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_as_in_a_shell() {
        for (pattern, name) in
            [("*.t?r", "é.tar"), ("a*b*c", "abxbc"), ("[a-c][!0-9]", "bé"), ("[x", "[x")]
        {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in [("*", ".a"), ("*", "Thumbs.db"), ("a*b", "abc"), ("[!a]", "a")] {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }

    #[test]
    fn escaped_text_stands_for_itself() {
        let text = "run[1] {a,b} *?[*]";
        let pattern = escape(text);
        assert!(matches(&pattern, text) && !has_wildcard(&pattern));
        assert_eq!(expand(&pattern).unwrap(), [pattern.as_str()]);
        assert_eq!(unescape(&pattern), text);
    }

    #[test]
    fn braces_expand_within_a_limit() {
        assert_eq!(expand("{a,b}{09..10}{x}").unwrap(), ["a09{x}", "b09{x}", "a10{x}", "b10{x}"]);
        assert!(expand("{0..99999999999}").is_err());
        assert!(expand("{0..9999}{0..9999}").is_err());
    }
}
