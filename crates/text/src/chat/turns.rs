//! Finds the assistant's turns in the text of a template that has no `generation` tags.
//!
//! The chat is rendered again with a placeholder for all that the assistant says. What surrounds the placeholders is
//! the context, and the turns are what the real text has between those pieces of context. The chat keeps its shape, so
//! it does not matter if the template treats the last turn specially. Nothing searches for a role's header, so a
//! message that contains one cannot pass for a turn.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::messages::{Chat, REASONING_KEYS, calls_tools, member, members, with_member};
use super::template::Template;
use crate::Tokenizer;

/// What the assistant says in a message, besides its content and its reasoning.
const SAID_KEYS: [&str; 4] = ["tool_calls", "function_call", "tool_plan", "refusal"];

/// Finding turns one at a time renders the chat for each. This bounds the turns times the bytes of the chat.
const MAX_BYTES_RENDERED: usize = 256 << 20;

/// What a template writes around the content of the assistant's messages that counts as said by the assistant.
pub(super) struct TurnFormat {
    /// What may come between the role's header and the content, such as an empty block of reasoning. Longest first.
    openings: Vec<String>,
    /// What may follow the content, up to and including the end-of-turn token.
    closings: Vec<String>,
    /// Whether the template takes only lists of parts as contents.
    needs_list_contents: bool,
}

impl TurnFormat {
    /// Renders a sample chat, in the first form that the template accepts.
    pub fn learn(template: &Template, tokenizer: &Tokenizer) -> Result<Self, String> {
        const TOOLS: &str = r#"[{"type": "function", "function": {"name": "f", "description": "f",
            "parameters": {"type": "object", "properties": {}, "required": []}}}]"#;
        let tools: Value = serde_json::from_str(TOOLS).map_err(|error| error.to_string())?;
        let no_tools = Value::from(());
        for (tools, as_lists) in
            [(&no_tools, false), (&no_tools, true), (&tools, false), (&tools, true)]
        {
            if let Some(format) = Self::learn_from_sample(template, tokenizer, tools, as_lists) {
                return Ok(format);
            }
        }
        Err("the template does not write out a plain chat between a user and the assistant"
            .to_owned())
    }

    fn learn_from_sample(
        template: &Template,
        tokenizer: &Tokenizer,
        tools: &Value,
        as_lists: bool,
    ) -> Option<Self> {
        let placeholder = placeholder_for("");
        // What the template writes after each message's content, in a chat of so many messages.
        let text_after_each = |count: usize, add_generation_prompt: bool| {
            let message = |role: &str| {
                Value::from_pairs([
                    ("role", Value::from(role)),
                    ("content", content(&placeholder, as_lists)),
                ])
            };
            let messages =
                ["user", "assistant"].into_iter().cycle().take(count).map(message).collect();
            let text = template
                .render(&Chat { messages, tools: tools.clone() }, add_generation_prompt)
                .ok()?
                .text;
            let pieces: Vec<String> = text.split(&placeholder).skip(1).map(str::to_owned).collect();
            (pieces.len() == count).then_some(pieces)
        };
        let [before_earlier, after_earlier, before_last, after_last] =
            text_after_each(4, false)?.try_into().ok()?;
        let after_user = text_after_each(1, false)?.pop()?;
        let prompt = text_after_each(1, true)?.pop()?;

        // The header ends where the generation prompt does. Failing that, it is all but the spaces before the content.
        let header = if prompt != after_user && before_earlier.starts_with(&prompt) {
            &prompt
        } else {
            before_earlier.trim_end_matches(' ')
        };
        let opening = |before: &str| {
            before
                .strip_prefix(header)
                .or(before.strip_prefix(&prompt).filter(|_| prompt != after_user))
                .map(str::to_owned)
        };
        let mut openings: Vec<String> =
            opening(&before_last).into_iter().chain(opening(&before_earlier)).collect();
        openings.sort_by_key(|opening| std::cmp::Reverse(opening.len()));

        // After the last turn there is no next header, so the first token there ends the turn. After an earlier turn
        // the first token may start the next header, unless it is known to end something.
        let last_closing =
            through_first_token(&after_last, tokenizer).unwrap_or(after_last.trim_end());
        let mut closings = vec![last_closing.to_owned()];
        if let Some(closing) = through_first_token(&after_earlier, tokenizer) {
            let is_eos =
                tokenizer.tokens_by_role.get("eos_token").is_some_and(|eos| eos == closing.trim());
            if is_eos || after_user.starts_with(closing) {
                closings.push(closing.to_owned());
            }
        }
        closings.retain(|closing| !closing.is_empty());
        Some(Self { openings, closings, needs_list_contents: as_lists })
    }

    /// The span of `text`, which is the chat rendered, that each of the assistant's messages takes.
    pub fn find_turns(
        &self,
        template: &Template,
        chat: &Chat,
        text: &str,
    ) -> Result<Vec<Range<usize>>, String> {
        let search =
            Search { format: self, template, chat, text, placeholder: placeholder_for(text) };
        let turns = chat.assistant_turns();
        if let Some(spans) = search.by_placeholders(&turns) {
            return Ok(spans);
        }

        if turns.len().saturating_mul(text.len()) > MAX_BYTES_RENDERED {
            return Err("the chat is too long to search turn by turn".to_owned());
        }
        let mut spans: Vec<Range<usize>> = Vec::new();
        for turn in turns {
            let span = search
                .by_placeholders(&[turn])
                .and_then(|mut spans| spans.pop())
                .or_else(|| search.by_prefix(turn));
            match span {
                Some(span) if spans.last().is_none_or(|last| last.end <= span.start) => {
                    spans.push(span)
                }
                _ => {
                    return Err(format!(
                        "the template does not write message {turn} in one place of its own"
                    ));
                }
            }
        }
        Ok(spans)
    }

    fn without_opening<'a>(&self, before: &'a str) -> &'a str {
        self.openings.iter().find_map(|opening| before.strip_suffix(opening)).unwrap_or(before)
    }

    fn without_closing<'a>(&self, after: &'a str) -> &'a str {
        self.closings.iter().find_map(|closing| after.strip_prefix(closing)).unwrap_or(after)
    }
}

/// The search for the turns of one chat.
struct Search<'a> {
    format: &'a TurnFormat,
    template: &'a Template,
    chat: &'a Chat,
    text: &'a str,
    placeholder: String,
}

impl Search<'_> {
    /// The spans of some turns, if the text is their context with something in place of each, in just one way.
    fn by_placeholders(&self, turns: &[usize]) -> Option<Vec<Range<usize>>> {
        let probe = self.with_placeholders(self.chat, turns);
        let probe_text = self.render(&probe, false)?;
        let mut context: Vec<&str> = probe_text.split(&self.placeholder).collect();
        if context.len() != turns.len() + 1 || self.hides_other_messages(turns) {
            return None;
        }
        for turn in 0..turns.len() {
            context[turn] = self.format.without_opening(context[turn]);
            context[turn + 1] = self.format.without_closing(context[turn + 1]);
        }
        gaps_between(&context, self.text)
    }

    /// Some templates write a tool's result only as part of the call to it. The result would vanish along with the
    /// call, and so be taken for the assistant's words.
    fn hides_other_messages(&self, turns: &[usize]) -> bool {
        if !turns.iter().any(|&turn| calls_tools(&self.chat.messages[turn])) {
            return false;
        }
        let marker = placeholder_for(&self.placeholder);
        let mut marked = self.chat.clone();
        for message in &mut marked.messages {
            if !matches!(member(message, "role").as_str(), Some("assistant" | "model")) {
                *message = with_member(message, "content", self.content_like(message, &marker));
            }
        }
        let count_markers = |chat: &Chat| Some(self.render(chat, false)?.matches(&marker).count());
        let with_calls = count_markers(&marked);
        with_calls.is_none() || with_calls != count_markers(&self.with_placeholders(&marked, turns))
    }

    /// What a turn adds to the generation prompt, if the text starts with the chat up to that turn. This serves
    /// templates in which a later message refers to a tool call, which a placeholder would take away.
    fn by_prefix(&self, turn: usize) -> Option<Range<usize>> {
        let first = |count: usize| Chat {
            messages: self.chat.messages[..count].to_vec(),
            tools: self.chat.tools.clone(),
        };
        let prompt = self.render(&first(turn), true)?;
        let through_turn = self.render(&first(turn + 1), false)?;
        let writes_header = prompt != self.render(&first(turn), false)?;
        let said = through_turn.strip_prefix(&prompt)?.trim_end();
        (writes_header && self.text.starts_with(&through_turn))
            .then(|| prompt.len()..prompt.len() + said.len())
    }

    fn with_placeholders(&self, chat: &Chat, turns: &[usize]) -> Chat {
        let is_said = |key: &Value| {
            key.as_str()
                .is_some_and(|key| SAID_KEYS.contains(&key) || REASONING_KEYS.contains(&key))
        };
        let mut chat = chat.clone();
        for &turn in turns {
            let message =
                Value::from_pairs(members(&chat.messages[turn]).filter(|(key, _)| !is_said(key)));
            chat.messages[turn] =
                with_member(&message, "content", self.content_like(&message, &self.placeholder));
        }
        chat
    }

    /// A content with the given text, in the form that the message has.
    fn content_like(&self, message: &Value, text: &str) -> Value {
        let is_list = member(message, "content").kind() == ValueKind::Seq;
        content(text, is_list || self.format.needs_list_contents)
    }

    fn render(&self, chat: &Chat, add_generation_prompt: bool) -> Option<String> {
        self.template.render(chat, add_generation_prompt).ok().map(|rendered| rendered.text)
    }
}

/// The gaps between two or more pieces that a text starts with, contains in order and ends with, if they fit in just
/// one way. They do when taking each piece as early as possible and as late as possible gives the same places.
fn gaps_between(pieces: &[&str], text: &str) -> Option<Vec<Range<usize>>> {
    let [first, middle @ .., last] = pieces else { return None };
    let end = first.len() + text.strip_prefix(first)?.strip_suffix(last)?.len();

    let mut gaps = Vec::new();
    let mut position = first.len();
    for piece in middle {
        let found = position + text[position..end].find(piece)?;
        gaps.push(position..found);
        position = found + piece.len();
    }
    gaps.push(position..end);

    let mut position = end;
    for (piece, gap_before) in middle.iter().zip(&gaps).rev() {
        position = text[..position].rfind(piece)?;
        if position != gap_before.end {
            return None;
        }
    }
    Some(gaps)
}

/// A word that is not in a text. It is made of digits, which no filter for case or escaping changes.
fn placeholder_for(text: &str) -> String {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    // The ends differ from all between them, so digits next to the word cannot shift where it is found.
    format!("8{:022o}9", hasher.finish())
}

fn content(text: &str, as_list: bool) -> Value {
    if as_list {
        vec![Value::from_pairs([("type", "text"), ("text", text)])].into()
    } else {
        text.into()
    }
}

/// A text up to the end of its first added token. Some vocabularies add runs of white space, which do not count.
fn through_first_token<'a>(text: &'a str, tokenizer: &Tokenizer) -> Option<&'a str> {
    let token = tokenizer
        .added_tokens_in(text)
        .into_iter()
        .find(|token| !text[token.clone()].trim().is_empty())?;
    Some(text[..token.end].trim_end())
}
