//! Faults that tests plant in real processes. Release builds do not contain them.
//!
//! `FOREBAY_FAULT` is `panic=N`, `abort=N` or `wedge=N`, which strike at record number N, or
//! `sleep=N`, which adds N microseconds to every record.

use std::{sync::LazyLock, sync::atomic::Ordering::Relaxed, thread::sleep, time::Duration};

use forebay_transforms::Context;

static FAULT: LazyLock<Option<(String, u64)>> = LazyLock::new(|| {
    let fault = std::env::var("FOREBAY_FAULT").ok()?;
    let (kind, number) = fault.split_once('=')?;
    Some((kind.into(), number.parse().ok()?))
});

pub(crate) fn inject(context: &Context) {
    let Some((kind, number)) = &*FAULT else { return };
    if kind == "sleep" {
        sleep(Duration::from_micros(number * context.records.len() as u64));
    } else if let Some(row) = context.records.iter().position(|record| record.number == *number) {
        context.progress.store(row, Relaxed);
        match kind.as_str() {
            "abort" => std::process::abort(),
            "wedge" => sleep(Duration::MAX),
            _ => panic!("planted"),
        }
    }
}
