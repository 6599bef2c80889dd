//! The life cycle of a trainer's sharing. `potluck-hub` decides, and Python carries out the
//! actions.

use potluck_core::Error;
use potluck_hub::client::{self, Change, Group};
use potluck_hub::protocol::Mismatch;
use pyo3::prelude::*;

use crate::errors::to_python;
use crate::messages::PyCause;

/// `Change` in `messages.py`.
#[derive(FromPyObject)]
enum PyChange<'py> {
    Named(String),
    Mismatch { cause: PyCause<'py>, must_leave: bool, was_admitted: bool },
}

#[pyclass(frozen, module = "potluck._native")]
pub struct SharingState(client::SharingState);

fn name_of(group: Group) -> String {
    format!("{group:?}")
}

#[pymethods]
impl SharingState {
    #[new]
    fn new() -> Self {
        Self(client::SharingState::default())
    }

    fn after(&self, change: PyChange<'_>, entropy: u64) -> PyResult<(Self, &'static str)> {
        let change = match change {
            PyChange::Mismatch { cause, must_leave, was_admitted } => {
                let mismatch = Mismatch { cause: cause.into(), must_leave, was_admitted };
                Change::Mismatch { mismatch, entropy }
            }
            PyChange::Named(name) => match name.as_str() {
                "workers started" => Change::WorkersStarted,
                "began fused" => Change::BeganFused,
                "company arrived" => Change::CompanyArrived,
                "pass ended" => Change::PassEnded,
                "outdated" => Change::Outdated,
                "needs own process" => Change::NeedsOwnProcess,
                "closed" => Change::Closed,
                other => return Err(to_python(Error::invalid(format!("no change {other:?}")))),
            },
        };
        let (state, action) = self.0.after(&change);
        Ok((Self(state), action.name()))
    }

    /// The names of the groups that other jobs can find.
    #[staticmethod]
    fn numbered_groups() -> Vec<String> {
        (0..Group::COUNT).map(Group::Numbered).map(name_of).collect()
    }

    #[getter]
    fn group(&self) -> String {
        name_of(self.0.group())
    }

    #[getter]
    fn is_isolated(&self) -> bool {
        matches!(self.0, client::SharingState::Isolated(_))
    }

    #[getter]
    fn is_resting(&self) -> bool {
        matches!(self.0, client::SharingState::Resting(_))
    }
}
