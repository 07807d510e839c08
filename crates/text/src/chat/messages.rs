//! Reads a chat from JSON, and evens out the forms in which data sets store one.

use minijinja::Value;
use minijinja::value::ValueKind;

/// The names that a message's reasoning goes by. Templates read the first two.
pub(super) const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// What a template is given.
#[derive(Clone)]
pub(super) struct Chat {
    pub messages: Vec<Value>,
    /// A list, or none.
    pub tools: Value,
}

impl Chat {
    pub fn parse(messages: &str, tools: Option<&str>) -> Result<Self, String> {
        const REMEDY: &str = r#"give a list such as [{"role": "user", "content": "Hello"}]"#;
        let list = parse_json(messages)
            .map_err(|error| format!("the messages are not JSON: {error}; {REMEDY}"))?;
        if list.kind() != ValueKind::Seq {
            return Err(format!("the messages are not a list; {REMEDY}"));
        }
        let mut messages = Vec::new();
        for (index, message) in items(&list).enumerate() {
            let message = parse_if_string(message);
            if member(&message, "role").as_str().is_none() {
                return Err(format!("message {index} has no role; {REMEDY}"));
            }
            messages.push(normalize(&message));
        }
        if messages.is_empty() {
            return Err("the chat has no messages; filter the record out".to_owned());
        }
        Ok(Self { messages, tools: parse_tools(tools.unwrap_or_default())? })
    }

    /// The indices of the assistant's messages. Gemma calls that role `model`.
    pub fn assistant_turns(&self) -> Vec<usize> {
        let is_assistant = |message: &Value| {
            matches!(member(message, "role").as_str(), Some("assistant" | "model"))
        };
        (0..self.messages.len()).filter(|&index| is_assistant(&self.messages[index])).collect()
    }

    pub fn has_tool_calls(&self) -> bool {
        self.messages.iter().any(calls_tools)
    }

    /// The chat with objects for the arguments of its tool calls, where OpenAI's format has JSON strings.
    pub fn with_parsed_arguments(&self) -> Self {
        self.map_tool_callers(|message| {
            let calls: Vec<Value> =
                items(&member(message, "tool_calls")).map(parse_arguments).collect();
            with_member(message, "tool_calls", calls.into())
        })
    }

    /// The chat with an empty string for the content of each message that has only tool calls.
    pub fn with_empty_contents(&self) -> Self {
        self.map_tool_callers(|message| match member(message, "content").is_undefined() {
            true => with_member(message, "content", "".into()),
            false => message.clone(),
        })
    }

    fn map_tool_callers(&self, change: impl Fn(&Value) -> Value) -> Self {
        let mut chat = self.clone();
        for message in chat.messages.iter_mut().filter(|message| calls_tools(message)) {
            *message = change(message);
        }
        chat
    }
}

pub(super) fn calls_tools(message: &Value) -> bool {
    member(message, "tool_calls").kind() == ValueKind::Seq
}

/// Drops null members and gives the reasoning under both its names, as transformers does.
fn normalize(message: &Value) -> Value {
    let mut message = Value::from_pairs(members(message).filter(|(_, value)| !value.is_none()));
    if let Some(reasoning) =
        REASONING_KEYS.iter().map(|key| member(&message, key)).find(|value| !value.is_undefined())
    {
        let thinking = std::iter::once((Value::from("thinking"), reasoning.clone()));
        message = with_member(
            &Value::from_pairs(thinking.chain(members(&message))),
            "reasoning_content",
            reasoning,
        );
    }
    let calls = member(&message, "tool_calls");
    if calls.as_str().is_some() {
        message = with_member(&message, "tool_calls", parse_if_string(calls));
    }
    message
}

/// Arrow gives a column one type, so data sets often store the list of tools, or each tool, as a JSON string.
fn parse_tools(text: &str) -> Result<Value, String> {
    const REMEDY: &str = "give a list of JSON schemas";
    if text.is_empty() {
        return Ok(Value::from(()));
    }
    let list =
        parse_json(text).map_err(|error| format!("the tools are not JSON: {error}; {REMEDY}"))?;
    if list.is_none() || list.as_str() == Some("") {
        return Ok(Value::from(()));
    }
    if list.kind() != ValueKind::Seq {
        return Err(format!("the tools are not a list; {REMEDY}"));
    }
    let tools: Vec<Value> = items(&list).map(parse_if_string).collect();
    match tools.iter().position(|tool| tool.kind() != ValueKind::Map) {
        Some(index) => Err(format!("tool {index} is not a JSON object; {REMEDY}")),
        None => Ok(tools.into()),
    }
}

/// A call has its arguments inside `function`, or beside its name.
fn parse_arguments(call: Value) -> Value {
    let call = parse_if_string(call);
    let function = member(&call, "function");
    if function.kind() == ValueKind::Map {
        return with_member(&call, "function", parse_arguments(function));
    }
    let arguments = member(&call, "arguments");
    if arguments.as_str().is_some() {
        with_member(&call, "arguments", parse_if_string(arguments))
    } else {
        call
    }
}

fn parse_json(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text).map(parse_if_string)
}

/// The list or object that a string holds as JSON. Any other value is returned as it is.
fn parse_if_string(value: Value) -> Value {
    match value.as_str().map(serde_json::from_str::<Value>) {
        Some(Ok(parsed)) if matches!(parsed.kind(), ValueKind::Map | ValueKind::Seq) => parsed,
        _ => value,
    }
}

/// An object's member, or undefined.
pub(super) fn member(object: &Value, key: &str) -> Value {
    object.get_attr(key).unwrap_or_default()
}

pub(super) fn members(object: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    object.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = Value> + use<> {
    list.try_iter().into_iter().flatten()
}

/// A copy of an object with one member set. A member that was there keeps its place.
pub(super) fn with_member(object: &Value, key: &str, value: Value) -> Value {
    Value::from_pairs(members(object).chain([(Value::from(key), value)]))
}
