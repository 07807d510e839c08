//! The variables that stores are set up by.

use std::{collections::HashMap, sync::Arc};

/// Holds all credentials back.
pub(super) const ANONYMOUS: &str = "FOREBAY_ANONYMOUS";
/// Permits asking the cloud's metadata address for credentials.
pub(super) const INSTANCE: &str = "FOREBAY_INSTANCE_CREDENTIALS";

/// The process's environment, or variables that stand in for all of it.
#[derive(Clone, Default)]
pub(crate) struct Env(pub Option<Arc<HashMap<String, String>>>);

impl Env {
    pub fn get(&self, name: &str) -> Option<String> {
        let value = match &self.0 {
            Some(variables) => variables.get(name).cloned(),
            None => std::env::var(name).ok(),
        };
        value.filter(|value| !value.is_empty())
    }

    pub fn all(&self) -> HashMap<String, String> {
        let names: Vec<String> = match &self.0 {
            Some(variables) => variables.keys().cloned().collect(),
            None => std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).collect(),
        };
        names.iter().filter_map(|name| Some((name.clone(), self.get(name)?))).collect()
    }

    pub fn first(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn is_set(&self, name: &str) -> bool {
        let on = |value: String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        self.get(name).is_some_and(on)
    }

    pub fn in_home(&self, path: &str) -> Option<String> {
        Some(format!("{}/{path}", self.get("HOME")?))
    }
}
