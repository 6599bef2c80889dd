use std::collections::HashMap;

use potluck_core::{Error, Result};
use serde::de::DeserializeOwned;

use crate::quoted;
use crate::rendezvous::{Machine, ThisMachine};

/// The variables and the hostname that resolvers read.
// It does not derive `Debug`, because the variables hold secrets.
#[derive(Clone)]
pub struct Environment {
    variables: HashMap<String, String>,
    pub(crate) hostname: String,
}

impl Environment {
    /// This process's environment, as it is now.
    pub fn current() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        let hostname = ThisMachine.hostname().unwrap_or_default();
        Self { variables: variables.collect(), hostname }
    }

    /// An environment with no variables.
    pub fn new(hostname: &str) -> Self {
        Self { variables: HashMap::new(), hostname: hostname.into() }
    }

    /// This environment with one variable set.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// A variable's trimmed value, unless that is empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.even_if_blank(name).filter(|value| !value.is_empty())
    }

    /// A variable that holds a TCP port, if it has a value.
    pub fn port(&self, name: &str) -> Result<Option<u16>> {
        let parse = |text: &str| {
            let port = text.parse().ok().filter(|&port| port > 0);
            port.ok_or_else(|| Error::invalid(format!("{name} is {}, not a port", quoted(text))))
        };
        self.get(name).map(parse).transpose()
    }

    pub(crate) fn even_if_blank(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(|value| value.trim())
    }

    pub(crate) fn require(&self, name: &str) -> Result<&str> {
        self.get(name).ok_or_else(|| Error::invalid(format!("{name} is not set")))
    }

    /// The first of these variables that has a value.
    pub(crate) fn first_of<'a>(&self, names: &[&'a str]) -> Option<&'a str> {
        names.iter().copied().find(|name| self.get(name).is_some())
    }

    /// Parses a variable if it has a value. An error names the variable.
    pub(crate) fn parse<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(name).map(parse).transpose().map_err(within(name))
    }

    pub(crate) fn number(&self, name: &str) -> Result<Option<usize>> {
        self.parse(name, number)
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.parse(name, json)
    }
}

/// A count of hosts or tasks, or an index among them.
pub(crate) fn number(text: &str) -> Result<usize> {
    let limit = crate::MAX_TASKS;
    let number = text.trim().parse().ok().filter(|&number| number <= limit);
    number.ok_or_else(|| {
        Error::invalid(format!("{} is not a number from 0 to {limit}", quoted(text)))
    })
}

pub(crate) fn json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|why| Error::invalid(format!("not the JSON that was expected: {why}")))
}

/// Puts the variable or file to blame before an error's message.
pub(crate) fn within(place: &str) -> impl Fn(Error) -> Error + '_ {
    move |error| Error::new(error.kind, format!("{place}: {error}"))
}
