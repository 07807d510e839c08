//! Users' Python, as `map` runs it.

mod process;
mod runner;

use std::path::PathBuf;

use forebay_plan::Pipeline;

pub use self::runner::Host;
pub(crate) use self::runner::{Outcome, Runner};

/// The Python that a worker may run for `map`.
#[derive(Clone, Debug, Default)]
pub struct Python {
    /// The interpreter that the command was installed for. With none, it is `FOREBAY_PYTHON`, or
    /// else `python3`.
    pub interpreter: Option<PathBuf>,
    /// The modules named in `--allow-python`.
    pub modules: Vec<String>,
}

impl Python {
    /// The modules whose functions a pipeline maps.
    pub fn needed(pipeline: &Pipeline) -> Vec<String> {
        let maps = pipeline.stages.iter().filter(|stage| stage.kind == "map");
        let names = maps.filter_map(|stage| stage.args.get("fn")?.as_str()?.split_once(':'));
        names.map(|(module, _)| module.into()).collect()
    }

    /// Whether a worker that allows `modules` can run a pipeline that needs `needed`. Allowing a
    /// package allows its submodules.
    pub fn covers(modules: &[String], needed: &[String]) -> bool {
        let within = |module: &str, allowed: &String| {
            module
                .strip_prefix(allowed)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        needed.iter().all(|module| modules.iter().any(|allowed| within(module, allowed)))
    }
}
