//! Python bindings. The module is private; `python/potluck` is the public face.

mod digest;
mod errors;
mod shared_window;
mod task_pool;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<shared_window::WindowCore>()?;
    module.add_class::<task_pool::TaskPoolCore>()?;
    module.add_class::<digest::PlainHasher>()?;
    module.add_function(wrap_pyfunction!(digest::digest_array, module)?)?;
    module.add_function(wrap_pyfunction!(digest::digest_bytes, module)?)?;
    Ok(())
}
