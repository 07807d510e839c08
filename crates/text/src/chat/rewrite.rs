//! Prepares a template's source for MiniJinja. Lines keep their numbers, so errors point into the user's text.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};

use super::bounds::{MAX_ELIFS, MAX_TAG_TOKENS};

/// The function that a `generation` block becomes a call to, as in transformers.
pub(super) const GENERATION: &str = "__generation";
/// The functions that the value of a `set` tag goes through, to bound its depth.
pub(super) const STORE: &str = "__store";
pub(super) const STORE_IN_NAMESPACE: &str = "__store_in_namespace";

pub(super) struct Rewritten {
    pub source: String,
    pub has_generation_tags: bool,
}

pub(super) fn rewrite(source: &str, syntax: &SyntaxConfig) -> Result<Rewritten, Error> {
    // Jinja reads every kind of line ending as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut rewritten = String::new();
    let mut copied = 0;
    let mut replace = |start: u32, end: u32, text: &str| {
        rewritten += &source[copied..start as usize];
        rewritten += text;
        copied = end as usize;
    };

    let mut has_generation_tags = false;
    let mut elifs = 0;
    let mut tag = Vec::new();
    for token in tokenize(&source, false, syntax.clone()) {
        let (token, span) = token?;
        if !matches!(token, Token::BlockEnd) {
            if matches!(token, Token::BlockStart | Token::VariableStart) {
                tag.clear();
            }
            tag.push((token, span));
            if tag.len() > MAX_TAG_TOKENS {
                return Err(too_complex(format!(
                    "a tag has more than {MAX_TAG_TOKENS} names, values and operators"
                )));
            }
            continue;
        }

        match tag.as_slice() {
            [_, (Token::Ident("generation"), name)] => {
                has_generation_tags = true;
                replace(name.start_offset, name.end_offset, &format!("call {GENERATION}()"));
            }
            [_, (Token::Ident("endgeneration"), name)] => {
                replace(name.start_offset, name.end_offset, "endcall")
            }
            [_, (Token::Ident("elif"), _), ..] => elifs += 1,
            [_, (Token::Ident("set"), _), rest @ .., (_, last)] => {
                // A filter before any `=` makes it a block, which stores only text.
                let end =
                    rest.iter().position(|(token, _)| matches!(token, Token::Assign | Token::Pipe));
                if let Some(end) = end
                    && let (Token::Assign, assign) = &rest[end]
                {
                    let in_namespace =
                        rest[..end].iter().any(|(token, _)| matches!(token, Token::Dot));
                    let function = if in_namespace { STORE_IN_NAMESPACE } else { STORE };
                    // The inner brackets make one argument of a bare tuple.
                    replace(assign.end_offset, assign.end_offset, &format!(" {function}(("));
                    replace(last.end_offset, last.end_offset, "))");
                }
            }
            _ => {}
        }
    }
    if elifs > MAX_ELIFS {
        return Err(too_complex(format!("it has more than {MAX_ELIFS} elif tags")));
    }
    Ok(Rewritten { source: rewritten + &source[copied..], has_generation_tags })
}

fn too_complex(cause: String) -> Error {
    Error::new(ErrorKind::SyntaxError, cause)
}
