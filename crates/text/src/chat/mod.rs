//! Chat templates: from a list of messages to ids and a loss mask.
//!
//! A chat is rendered and tokenised whole, as in transformers. The spans of the text that the assistant says come from
//! the template's `generation` tags, or else from [`turns`], and [`mask`] finds the tokens that overlap them.

mod mask;
mod messages;
mod python_json;
mod strftime;
mod template;
mod turns;

use std::ops::Range;
use std::sync::Arc;

use self::messages::Chat;
use self::template::{Rendered, Template};
use self::turns::TurnFormat;
use crate::{Tokenizer, catch_panic};

/// Renders and tokenises chats. Any number of threads may share one.
pub struct ChatTemplate {
    tokenizer: Arc<Tokenizer>,
    default: Renderer,
    /// Some tokenizers have a second template, for chats with tools.
    tool_use: Option<Renderer>,
}

impl ChatTemplate {
    /// `template` is Jinja text, or the name of one of the tokenizer's own; `None` is its default.
    pub fn new(tokenizer: Arc<Tokenizer>, template: Option<&str>) -> Result<Self, String> {
        let own = &tokenizer.chat_templates;
        let wanted = template.unwrap_or("default");
        let source = match own.get(wanted) {
            Some(source) => source,
            None if wanted.contains("{{") || wanted.contains("{%") => wanted,
            None if own.is_empty() => {
                return Err("the tokenizer has no chat template; give the folder of a chat model's tokenizer, \
                    or pass a template's Jinja text as template="
                    .to_owned());
            }
            None => {
                let names: Vec<_> = own.keys().collect();
                return Err(format!(
                    "the tokenizer has no chat template named {wanted:?}; pass one of {names:?} or Jinja text as template="
                ));
            }
        };
        let default = Renderer::new(source, &tokenizer)?;
        let tool_use = match (template, own.get("tool_use")) {
            (None, Some(source)) => Some(Renderer::new(source, &tokenizer)?),
            _ => None,
        };
        Ok(Self { tokenizer, default, tool_use })
    }

    /// Appends the ids of a chat, and for each id 1 if the assistant says it, else 0. On an error it appends nothing.
    /// `messages` and `tools` are JSON text.
    pub fn encode(
        &self,
        messages: &str,
        tools: Option<&str>,
        max_length: Option<usize>,
        ids: &mut Vec<i32>,
        loss_mask: &mut Vec<u8>,
    ) -> Result<(), String> {
        let chat = Chat::parse(messages, tools)?;
        let renderer = match &self.tool_use {
            Some(tool_use) if !chat.tools.is_none() => tool_use,
            _ => &self.default,
        };
        let (text, spans) = renderer.render(&chat)?;

        let (ids_start, mask_start) = (ids.len(), loss_mask.len());
        self.tokenizer.encode(&text, false, None, ids)?;
        match catch_panic(|| mask::overlapping(&self.tokenizer, &text, &ids[ids_start..], &spans)) {
            Ok(mask) => loss_mask.extend(mask),
            Err(error) => {
                ids.truncate(ids_start);
                return Err(error);
            }
        }
        if let Some(max_length) = max_length {
            self.tokenizer.truncate(ids, ids_start, max_length);
            self.tokenizer.truncate(loss_mask, mask_start, max_length);
        }
        Ok(())
    }
}

/// A template, with the way to find the assistant's spans in its text.
struct Renderer {
    template: Template,
    /// `None` if the template has `generation` tags. An error matters only to chats in which the assistant speaks.
    turn_format: Option<Result<TurnFormat, String>>,
}

impl Renderer {
    fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self, String> {
        let template = Template::compile(source, &tokenizer.tokens_by_role)?;
        let turn_format =
            (!template.has_generation_tags).then(|| TurnFormat::learn(&template, tokenizer));
        Ok(Self { template, turn_format })
    }

    /// The chat's text, and the spans of it that the assistant says, in order.
    fn render(&self, stored: &Chat) -> Result<(String, Vec<Range<usize>>), String> {
        let (chat, rendered) = self.render_first_accepted(stored)?;
        let spans = match &self.turn_format {
            None => rendered.generation_spans,
            Some(_) if chat.assistant_turns().is_empty() => Vec::new(),
            Some(format) => {
                let format = format.as_ref().map_err(String::clone);
                format.and_then(|format| format.find_turns(&self.template, &chat, &rendered.text)).map_err(|cause| {
                    format!(
                        "cannot tell which tokens the assistant says: {cause}; pass a template that puts them between \
                        {{% generation %}} and {{% endgeneration %}}"
                    )
                })?
            }
        };
        Ok((rendered.text, spans))
    }

    /// Templates disagree on the form of a tool call, so this tries each form. The error is that of the usual one.
    fn render_first_accepted(&self, stored: &Chat) -> Result<(Chat, Rendered), String> {
        let usual = stored.with_parsed_arguments();
        let error = match self.template.render(&usual, false) {
            Ok(rendered) => return Ok((usual, rendered)),
            Err(error) => error,
        };
        if stored.has_tool_calls() {
            for chat in [usual.with_empty_contents(), stored.clone(), stored.with_empty_contents()]
            {
                if let Ok(rendered) = self.template.render(&chat, false) {
                    return Ok((chat, rendered));
                }
            }
        }
        Err(error)
    }
}
