//! Python bindings. The module is private; `python/potluck` is the public face.

mod batching;
mod cache;
mod cluster;
mod commands;
mod descriptor;
mod digest;
mod endpoint;
mod errors;
mod exchange;
mod file_stamp;
mod loop_stats;
mod memory;
mod messages;
mod model;
mod process_local;
mod rendezvous;
mod schema;
mod session;
mod shared_window;
mod sharing_state;
mod task_pool;
mod vision;
mod watch;
mod worker;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    potluck_link::log::start();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("MAX_PREFETCH", potluck_hub::protocol::MAX_PREFETCH)?;
    module.add("MAX_BATCH_ROWS", potluck_hub::protocol::MAX_BATCH_ROWS)?;
    module.add("BULK_BYTES", potluck_shm::BULK_BYTES)?;
    module.add_class::<loop_stats::LoopStats>()?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<endpoint::GatewaySupervisor>()?;
    module.add_class::<memory::Memory>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<sharing_state::SharingState>()?;
    module.add_class::<worker::Worker>()?;
    module.add_function(wrap_pyfunction!(commands::parse_size, module)?)?;
    module.add_function(wrap_pyfunction!(commands::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(commands::serve_hub, module)?)?;
    module.add_function(wrap_pyfunction!(messages::sample_seeds, module)?)?;
    module.add_function(wrap_pyfunction!(memory::copy_rows, module)?)?;
    module.add_function(wrap_pyfunction!(worker::die_with, module)?)?;
    module.add_class::<shared_window::WindowCore>()?;
    module.add_class::<task_pool::TaskPoolCore>()?;
    module.add_class::<digest::PlainHasher>()?;
    module.add_function(wrap_pyfunction!(digest::digest_array, module)?)?;
    module.add_function(wrap_pyfunction!(digest::digest_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(digest::first_difference, module)?)?;
    module.add_function(wrap_pyfunction!(digest::holds_same, module)?)?;
    module.add_class::<vision::JpegDecoder>()?;
    module.add_class::<vision::Pixels>()?;
    module.add_function(wrap_pyfunction!(memory::keep_freed_memory, module)?)?;
    batching::register(module)?;
    cache::register(module)?;
    cluster::register(module)?;
    model::register(module)?;
    rendezvous::register(module)?;
    schema::register(module)?;
    Ok(())
}
