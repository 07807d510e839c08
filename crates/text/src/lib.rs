//! Turns text and chats into the token ids that transformers gives for them, without Python.
//!
//! The crate reads no files itself: [`Tokenizer::load`] takes their contents. Its errors are messages for users.

mod added_tokens;
mod chat;
mod class;
mod class_rules;
mod config;
mod tokenizer;

pub use chat::ChatTemplate;
pub use config::{FILES, keep_essentials};
pub use tokenizer::Tokenizer;

/// Runs a dependency's code on users' files or text. A panic in it becomes an error, and fails only that job.
fn catch_panic<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(message.unwrap_or("an unknown fault").to_owned())
    })
}
