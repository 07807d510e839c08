//! `forebay._native`, which the typed package in `python/` wraps.

mod arrays;
mod batch;
mod errors;
mod host;
mod loader;
mod logging;
mod look;
mod pipeline;
mod shapes;
mod thumbnail;
mod values;
mod wait;

use std::{ffi::OsString, path::PathBuf};

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the `forebay` command.
#[pyfunction]
fn main(py: Python<'_>, interpreter: PathBuf, arguments: Vec<OsString>) -> u8 {
    py.detach(|| forebay_cli::main(forebay_cli::Launcher::Python(interpreter), arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<arrays::Arrays>()?;
    module.add_class::<loader::Loader>()?;
    module.add_class::<look::Look>()?;
    module.add_class::<pipeline::Pipeline>()?;
    module.add_function(wrap_pyfunction!(batch::hold_buffer, module)?)?;
    module.add_function(wrap_pyfunction!(batch::release_buffer, module)?)?;
    module.add_function(wrap_pyfunction!(host::stop_calls, module)?)?;
    module.add_function(wrap_pyfunction!(pipeline::declarations, module)?)?;
    module.add_function(wrap_pyfunction!(pipeline::load, module)?)?;
    module.add_function(wrap_pyfunction!(thumbnail::thumbnail, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
