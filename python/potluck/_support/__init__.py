"""What every other part uses: logging, messages to Rust, and looking into other libraries."""
