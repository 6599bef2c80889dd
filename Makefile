# Every target sets up what it needs under .venv. It takes Rust and Python 3.10 or later.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
export PATH := $(CURDIR)/$(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/.venv

.PHONY: build demo test quick lint chaos bench

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/%.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --extra demo --group $*
	touch $@

build: .venv/build.installed
	$(BIN)/maturin develop --quiet --release --uv

demo: build
	$(BIN)/potluck demo

test: .venv/test.installed build
	cargo test --quiet --workspace --exclude potluck-py
	$(BIN)/python -m mypy.stubtest --allowlist tests/stubtest-allowlist.txt potluck._native
	$(BIN)/pytest

quick: lint build
	cargo test --quiet --workspace --exclude potluck-py --exclude potluck-cluster --exclude potluck-flight
	$(BIN)/pytest --quiet --numprocesses 4 -m "not slow"

lint: .venv/test.installed
	cargo fmt --all --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --quiet --workspace --all-targets -- -D warnings
	cargo clippy --quiet --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

chaos: .venv/test.installed build
	$(BIN)/python tests/chaos.py

bench: .venv/bench.installed build
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.peers.chart target/bench/results.json docs/benchmark.svg
	$(BIN)/python benchmarks/memory.py
	PYTHONPATH=tests $(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/shared_model.py
