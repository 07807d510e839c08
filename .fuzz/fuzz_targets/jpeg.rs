//! Any bytes are declined, or decode to the same pixels as with zune-jpeg.
//!
//! Run `cargo +nightly fuzz run --fuzz-dir .fuzz jpeg` with a few small JPEG files in
//! `.fuzz/corpus/jpeg`.
#![cfg_attr(fuzzing, no_main)]

#[path = "../../crates/jpeg/src/tests/oracle.rs"]
mod oracle;

use std::cell::RefCell;

use forebay_jpeg::{Decoder, Region};

thread_local! {
    /// Kept between inputs as a worker keeps it, so that what one file leaves behind is tested too.
    static DECODER: RefCell<Decoder> = RefCell::default();
}

fn check(jpeg: &[u8]) {
    // The last bytes choose the crop, so a plain JPEG file is a valid input.
    if let Some(choice) = jpeg.last_chunk::<4>() {
        DECODER.with_borrow_mut(|decoder| oracle::check(decoder, jpeg, choice.map(usize::from)));
    }
}

forebay_fuzz::main!(check);
