//! Runs a Jinja template as transformers does, within bounds on its work.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, context};

use super::messages::Chat;
use super::{python_json, strftime};
use crate::catch_panic;

/// The work of one rendering. An instruction costs a unit, as do 64 bytes of data, so this bounds memory too.
const FUEL: u64 = 2_000_000;
/// The depth of nested scopes. A macro's call counts as several.
const MAX_RECURSION: usize = 150;
pub(super) const MAX_OUTPUT_BYTES: usize = 16 << 20;

const NAME: &str = "template";
/// The function that a `generation` block becomes a call to.
const GENERATION: &str = "__generation";
/// The variable through which that function reaches the rendering's [`Progress`].
const PROGRESS: &str = "__progress";

pub(super) struct Template {
    environment: Environment<'static>,
    pub has_generation_tags: bool,
}

pub(super) struct Rendered {
    pub text: String,
    /// The bytes of the text that each `generation` block wrote.
    pub generation_spans: Vec<Range<usize>>,
}

impl Template {
    pub fn compile(
        source: &str,
        tokens_by_role: &BTreeMap<String, String>,
    ) -> Result<Self, String> {
        catch_panic(|| Self::build(source, tokens_by_role).map_err(|error| error.to_string()))
            .map_err(|cause| {
                format!("the chat template does not compile: {cause}; correct it, or pass another")
            })
    }

    fn build(source: &str, tokens_by_role: &BTreeMap<String, String>) -> Result<Self, Error> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        // Jinja reads every kind of line ending as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let rewritten = rewrite_generation_tags(&source, &syntax)?;
        let has_generation_tags = rewritten != source;

        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_debug(false);
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(MAX_RECURSION);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_function("strftime_now", strftime::strftime_now);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function(GENERATION, generation);
        for (role, token) in tokens_by_role {
            environment.add_global(role.clone(), token.as_str());
        }
        environment.add_template_owned(NAME, rewritten)?;
        Ok(Self { environment, has_generation_tags })
    }

    pub fn render(&self, chat: &Chat, add_generation_prompt: bool) -> Result<Rendered, String> {
        let progress = Arc::new(Progress::default());
        let mut output = Output { bytes: Vec::new(), progress: progress.clone() };
        let variables = context! {
            messages => Value::from(chat.messages.clone()),
            tools => chat.tools.clone(),
            documents => Value::from(()),
            add_generation_prompt => add_generation_prompt,
            __progress => Value::from_dyn_object(progress),
        };
        let blocks = catch_panic(|| {
            let template = self.environment.get_template(NAME).map_err(|error| describe(&error))?;
            let finished = template
                .render_captured_to(variables, &mut output)
                .map_err(|error| describe(&error))?;
            Ok(finished
                .state()
                .get_extension::<GenerationBlocks>()
                .map(|blocks| blocks.0.clone())
                .unwrap_or_default())
        })?;
        let text = String::from_utf8(output.bytes).map_err(|error| error.to_string())?;

        let mut generation_spans: Vec<Range<usize>> = Vec::new();
        for (start, said) in blocks {
            // Output that is held back and written later has no known position. transformers marks the wrong text.
            let follows_last = generation_spans.last().is_none_or(|last| last.end <= start);
            if !follows_last || !text[start..].starts_with(&said) {
                return Err("the chat template has a generation block inside a macro or another block that captures \
                    its output; move the tags outside it"
                    .to_owned());
            }
            generation_spans.push(start..start + said.len());
        }
        Ok(Rendered { text, generation_spans })
    }
}

fn describe(error: &Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => {
            "the chat template takes too many steps or too much memory; shorten the chat, or correct the template".into()
        }
        ErrorKind::WriteFailure => format!(
            "the chat template writes more than {} MiB; shorten the chat, or correct the template",
            MAX_OUTPUT_BYTES >> 20
        ),
        _ => format!("the chat template fails: {error}; correct the messages, or pass another template"),
    }
}

fn raise_exception(message: Value) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message.to_string()))
}

/// Turns `generation` blocks, which MiniJinja lacks, into the call blocks that transformers makes of them.
fn rewrite_generation_tags(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let mut rewritten = String::new();
    let mut copied = 0;
    let mut opens_tag = false;
    for token in tokenize(source, false, syntax.clone()) {
        let (token, span) = token?;
        if opens_tag && let Token::Ident(name @ ("generation" | "endgeneration")) = token {
            rewritten += &source[copied..span.start_offset as usize];
            rewritten += &if name == "generation" {
                format!("call {GENERATION}()")
            } else {
                "endcall".to_owned()
            };
            copied = span.end_offset as usize;
        }
        opens_tag = matches!(token, Token::BlockStart);
    }
    Ok(rewritten + &source[copied..])
}

/// Where each `generation` block began, and what it wrote. No marker goes into the text, so none can be forged.
#[derive(Default)]
struct GenerationBlocks(Vec<(usize, String)>);

fn generation(state: &mut State, arguments: Kwargs) -> Result<Value, Error> {
    let said = arguments.get::<Value>("caller")?.call(state, &[])?;
    let progress = state.lookup(PROGRESS).and_then(|value| value.downcast_object::<Progress>());
    let progress = progress.ok_or_else(|| {
        Error::new(ErrorKind::InvalidOperation, format!("{PROGRESS} is reserved"))
    })?;
    let start = progress.bytes_written.load(Ordering::Relaxed);
    state.get_or_insert_extension_with(GenerationBlocks::default).0.push((start, said.to_string()));
    Ok(said)
}

#[derive(Debug, Default)]
struct Progress {
    bytes_written: AtomicUsize,
}

impl minijinja::value::Object for Progress {}

struct Output {
    bytes: Vec<u8>,
    progress: Arc<Progress>,
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.extend_from_slice(bytes);
        self.progress.bytes_written.store(self.bytes.len(), Ordering::Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
