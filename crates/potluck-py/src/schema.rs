//! Turns a [`Schema`] into the bytes in a block's header, and back.

use potluck_core::Error;
use potluck_schema::Schema;
use pyo3::prelude::*;

use crate::errors::to_python;

fn malformed(why: serde_json::Error) -> PyErr {
    to_python(Error::invalid(format!("the schema of some rows is malformed or too deep: {why}")))
}

#[pyfunction]
fn dump_schema(schema: &Schema) -> PyResult<Vec<u8>> {
    schema.to_bytes().map_err(malformed)
}

#[pyfunction]
fn load_schema(data: &[u8]) -> PyResult<Schema> {
    Schema::from_bytes(data).map_err(malformed)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Schema>()?;
    module.add_function(wrap_pyfunction!(dump_schema, module)?)?;
    module.add_function(wrap_pyfunction!(load_schema, module)?)
}
