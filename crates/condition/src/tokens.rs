//! From text to the tokens that the parser may see.
//!
//! SQL has a thousand keywords, and many are common names of fields. Only the few of our language
//! stay keywords here, so the parser reads all others as names and never enters the rest of SQL.

use std::{iter::Peekable, vec};

use sqlparser::{
    dialect::Dialect,
    keywords::Keyword,
    tokenizer::{Token, TokenWithSpan, Tokenizer, Word},
};

use crate::{
    mistake::{Location, Mistake, excerpt},
    tree::MAX_DEPTH,
};

/// Each operator can add a level to the parser's tree, which is dropped by recursion.
const MAX_OPERATORS: usize = 50_000;

/// Standard SQL, with names in any script, in double quotes or in backticks.
#[derive(Debug)]
pub(crate) struct ConditionDialect;

impl Dialect for ConditionDialect {
    fn is_identifier_start(&self, character: char) -> bool {
        character.is_alphabetic() || character == '_'
    }

    fn is_identifier_part(&self, character: char) -> bool {
        character.is_alphanumeric() || character == '_'
    }

    /// Otherwise the parser tries a failed `NOT (...)` again as a call, at every level.
    fn is_reserved_for_identifier(&self, _: Keyword) -> bool {
        true
    }
}

/// The tokens of `text`, in which values and operators alternate and parentheses match.
pub(crate) fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>, Mistake> {
    let mut all = (Tokenizer::new(&ConditionDialect, text).tokenize_with_location())
        .map_err(|error| Mistake::new(error.location, error.message.to_lowercase()))?;
    all.retain(|token| !matches!(token.token, Token::Whitespace(_)));

    let mut rest = all.into_iter().peekable();
    let mut tokens: Vec<TokenWithSpan> = Vec::new();
    let mut open_parentheses = Vec::new();
    let (mut expects_value, mut operators) = (true, 0);
    while let Some(mut token) = rest.next() {
        let location = token.span.start;
        join_dotted_name(&mut token, &mut rest);
        let previous = tokens.last().map(|previous| &previous.token);
        let expects_value_next = if expects_value {
            accept_value(&mut token.token, previous).map(|is_complete| !is_complete)
        } else {
            operators += usize::from(!matches!(token.token, Token::Comma | Token::RParen));
            accept_operator(&token.token, previous)
        };
        expects_value = expects_value_next.ok_or_else(|| unexpected(&tokens, &token))?;

        if token.token == Token::LParen {
            open_parentheses.push(location);
        } else if token.token == Token::RParen && open_parentheses.pop().is_none() {
            return Err(Mistake::new(location, "this parenthesis was never opened"));
        }
        if open_parentheses.len() > MAX_DEPTH {
            return Err(too_deep(location));
        }
        if operators > MAX_OPERATORS {
            let message = format!("there are over {MAX_OPERATORS} operators; use IN for a list");
            return Err(Mistake::new(location, message));
        }
        tokens.push(token);
    }
    match open_parentheses.pop() {
        Some(location) => Err(Mistake::new(location, "this parenthesis is never closed")),
        None if expects_value => Err(unfinished(&tokens)),
        None => Ok(tokens),
    }
}

/// Makes one quoted name of `image.path`.
fn join_dotted_name(token: &mut TokenWithSpan, rest: &mut Peekable<vec::IntoIter<TokenWithSpan>>) {
    let Token::Word(name) = &mut token.token else { return };
    while let Some(period) = rest.next_if(|next| next.token == Token::Period) {
        let member = rest.next_if(|next| matches!(next.token, Token::Word(_)));
        let Some(TokenWithSpan { token: Token::Word(member), span }) = member else {
            // The caller refuses a period.
            *token = period;
            return;
        };
        name.value.push('.');
        name.value.push_str(&member.value);
        name.keyword = Keyword::NoKeyword;
        name.quote_style = Some('`');
        token.span.end = span.end;
    }
}

/// Whether `token` completes a value, or `None` if it cannot stand where one is expected.
fn accept_value(token: &mut Token, previous: Option<&Token>) -> Option<bool> {
    match token {
        Token::Word(word) => match word.keyword {
            Keyword::AND | Keyword::OR => None,
            Keyword::NOT => Some(false),
            Keyword::NULL | Keyword::TRUE | Keyword::FALSE => Some(true),
            _ if word.value == "None" && word.quote_style.is_none() => None,
            _ => {
                word.keyword = Keyword::NoKeyword;
                Some(true)
            }
        },
        Token::Number(_, false) | Token::SingleQuotedString(_) => Some(true),
        Token::LParen | Token::Minus | Token::Plus => Some(false),
        // A call without arguments gets a better message later.
        Token::RParen if previous == Some(&Token::LParen) => Some(true),
        _ => None,
    }
}

/// Whether a value has to follow `token`, or `None` if it cannot stand after a value.
fn accept_operator(token: &Token, previous: Option<&Token>) -> Option<bool> {
    use {Keyword as K, Token as T};
    match token {
        T::Word(word) => match word.keyword {
            K::AND | K::OR | K::IS | K::IN | K::BETWEEN | K::LIKE | K::ILIKE | K::ESCAPE => {
                Some(true)
            }
            K::NOT => Some(false),
            _ => None,
        },
        T::Eq | T::DoubleEq | T::Neq | T::Lt | T::LtEq | T::Gt | T::GtEq => Some(true),
        T::Plus | T::Minus | T::Mul | T::Div | T::Mod | T::Comma => Some(true),
        T::LParen => {
            matches!(previous, Some(T::Word(Word { keyword: K::NoKeyword, .. }))).then_some(true)
        }
        T::RParen => Some(false),
        _ => None,
    }
}

pub(crate) fn too_deep(location: Location) -> Mistake {
    Mistake::new(location, format!("it is nested over {MAX_DEPTH} levels deep; simplify it"))
}

/// The mistake of a condition that stops after `tokens`.
pub(crate) fn unfinished(tokens: &[TokenWithSpan]) -> Mistake {
    match tokens.last() {
        Some(last) => Mistake::new(last.span.end, "the condition is unfinished"),
        None => Mistake::new(Location::new(1, 1), "it is empty; write one such as score >= 3"),
    }
}

/// The mistake of a `token` that cannot follow those `before` it.
pub(crate) fn unexpected(before: &[TokenWithSpan], token: &TokenWithSpan) -> Mistake {
    let previous = before.last().map_or(&Token::EOF, |previous| &previous.token);
    let found = excerpt(&token.to_string());
    let message = match hint(previous, &token.token) {
        Some(hint) => format!("unexpected {found}; {hint}"),
        None => format!("unexpected {found}"),
    };
    Mistake::new(token.span.start, message)
}

/// What the writer of these two tokens probably meant.
fn hint(previous: &Token, token: &Token) -> Option<&'static str> {
    let is_any = |token: &Token, words: &[&str]| match token {
        Token::Word(Word { value, quote_style: None, .. }) => {
            words.iter().any(|word| value.eq_ignore_ascii_case(word))
        }
        _ => false,
    };
    Some(match token {
        Token::Ampersand | Token::Overlap => "write AND",
        Token::Pipe | Token::StringConcat => "write OR",
        Token::Tilde | Token::ExclamationMark => "write NOT",
        Token::LBracket => "a list takes parentheses, as in x IN (1, 2), and nothing is indexed",
        Token::SemiColon => "a condition is one expression, with no semicolon",
        _ if is_any(token, &["None"]) => "write IS NULL or IS NOT NULL",
        _ if is_any(previous, &["SELECT", "WHERE"]) => {
            "write only what would follow WHERE, with no query or subquery"
        }
        _ if is_any(previous, &["IN"]) => {
            "write x IN (1, 2), or contains(field, x) to search a string or a list"
        }
        _ if is_any(previous, &["IS"]) => "IS takes NULL, TRUE or FALSE; compare others with =",
        _ if is_any(previous, &["CASE"]) || is_any(token, &["AS"]) => {
            "CASE and CAST are not supported"
        }
        _ if is_any(token, &["AND", "OR"]) || is_any(previous, &["NOT"]) => {
            "if a keyword is the name of a field, put it in double quotes"
        }
        Token::Word(_) | Token::Number(..) | Token::Period | Token::Colon | Token::Char(_) => {
            "an operator may be missing, or a field's name may need double quotes"
        }
        _ => return None,
    })
}
