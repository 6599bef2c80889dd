# Every target sets up what it needs under .venv. It takes Rust and Python 3.10 or later.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# Some systems keep `ip` in a folder that only root has on PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH):/usr/sbin:/sbin
export VIRTUAL_ENV := $(CURDIR)/.venv

# The tests run these programs.
TEST_TOOLS := hostname ip mount nsenter openssl prlimit taskset unshare

# `make quick` runs these too, since some packages have tests only in files that are marked slow.
QUICK_AMONG_SLOW := \
	tests/batching/test_model_calls.py::test_calls_are_merged_split_and_padded \
	tests/commands/test_run.py::test_a_program_on_the_path_can_stand_for_the_script \
	tests/images/test_deferred_images.py \
	tests/images/test_vision.py::test_the_usual_recipes_are_native_throughout \
	tests/ray_actors/test_ray.py::test_without_ray

.PHONY: build wheel local-wheel demo test-tools test quick test-versions test-ultralytics lint chaos bench

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/%.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --group $*
	touch $@

.venv/demo.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --extra demo
	touch $@

# Hundreds of processes import the package in the tests, and may not be allowed to cache bytecode.
build: .venv/build.installed
	$(BIN)/maturin develop --quiet --release --uv
	$(BIN)/python -m compileall -q python

# Zig links against glibc 2.28, whichever this machine has, and maturin checks the result.
wheel: .venv/wheel.installed
	$(BIN)/maturin build --quiet --release --zig --compatibility manylinux_2_28 --out dist

demo: .venv/demo.installed build
	$(BIN)/potluck demo

test-tools:
	@missing=; for tool in cargo cc $(TEST_TOOLS); do \
		command -v $$tool >/dev/null || missing="$$missing $$tool"; done; \
	test -z "$$missing" || { echo "The tests need programs that are not on PATH:$$missing" >&2; exit 1; }

# The slow tests get processes of their own, since their libraries make every fork slower.
# Many of the others wait out time limits, so it takes three processes to fill two cores.
test: test-tools .venv/test.installed build
	cargo test --quiet --workspace --exclude potluck-py
	$(BIN)/python -m mypy.stubtest --allowlist tests/stubtest-allowlist.txt potluck._native
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m "not slow"
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

quick: lint build
	cargo test --quiet --workspace --exclude potluck-py -- --skip lengthy_
	$(BIN)/pytest --quiet --numprocesses 2 -m "not slow and not lengthy"
	$(BIN)/pytest --quiet $(QUICK_AMONG_SLOW)

# This wheel is for this machine alone, so it reuses what `make build` has compiled.
local-wheel: .venv/build.installed
	rm -rf target/wheels
	$(BIN)/maturin build --quiet --release --compatibility linux

test-versions: local-wheel
	tests/versions.sh target/wheels/*.whl

# Ultralytics is under the AGPL, so it has an environment of its own and no other target needs it.
ULTRALYTICS := target/ultralytics
test-ultralytics: local-wheel
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(ULTRALYTICS)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(ULTRALYTICS) \
		--excludes tests/with_ultralytics/excluded.txt --group ultralytics \
		--reinstall-package potluck target/wheels/*.whl
	$(ULTRALYTICS)/bin/pytest tests/with_ultralytics/check_training.py

lint: .venv/test.installed
	cargo fmt --all --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --quiet --workspace --all-targets -- -D warnings
	cargo clippy --quiet --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

chaos: .venv/test.installed build
	PYTHONPATH=tests/support $(BIN)/python tests/workers/chaos.py

bench: .venv/bench.installed build
	$(BIN)/python benchmarks/images.py
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.chart target/bench docs/benchmark.svg
	$(BIN)/python benchmarks/memory.py
	PYTHONPATH=tests/support $(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/shared_model.py
	$(BIN)/python benchmarks/first_batch.py
	$(BIN)/python benchmarks/later_passes.py
	$(BIN)/python benchmarks/sweeps.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/python benchmarks/cache.py
