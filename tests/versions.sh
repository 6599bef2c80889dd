#!/usr/bin/env bash
# Runs the drop-in and sharing tests on the oldest and the newest supported versions.
#
#   tests/versions.sh WHEEL [PYTEST_OPTION...]
#
# COMBINATIONS    which of "oldest newest" to test
# OLDEST_PYTHON   an interpreter to use instead of python3.10 on PATH
# NEWEST_PYTHON   an interpreter to use instead of python3.14 on PATH
# ENVIRONMENTS    where the environments are kept (target/versions); each takes gigabytes
set -euo pipefail
cd "$(dirname "$0")/.."
wheel=$1
shift
environments=${ENVIRONMENTS:-$PWD/target/versions}
declare -A python_versions=([oldest]=3.10 [newest]=3.14)

# Prints the path of a combination's interpreter, and installs it from conda-forge if need be.
interpreter() {
    local version=${python_versions[$1]} variable=${1^^}_PYTHON
    local conda=$environments/python-$version
    if [[ -n ${!variable:-} ]]; then
        echo "${!variable}"
    # A version manager puts commands on PATH that do not run, so finding one is not enough.
    elif "python$version" -c "import sys; print(sys.executable)" 2>/dev/null; then
        return
    elif [[ -x $conda/bin/python ]]; then
        echo "$conda/bin/python"
    elif command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$conda" --override-channels \
            --channel conda-forge "python=$version" >&2 && echo "$conda/bin/python"
    else
        echo "Python $version is missing: put python$version or micromamba on PATH," \
            "or set $variable" >&2
        return 1
    fi
}

# The tests must import the installed wheel, not the checkout.
unset PYTHONPATH
status=0
for name in ${COMBINATIONS:-oldest newest}; do
    python=$environments/$name/bin/python
    if [[ ! -x $python ]]; then
        base=$(interpreter "$name")
        uv venv --quiet --clear --python "$base" "$environments/$name"
    fi
    uv pip install --quiet --python "$python" --compile-bytecode --upgrade --group "$name"
    uv pip install --quiet --python "$python" --compile-bytecode --reinstall --no-deps "$wheel"
    "$python" -c "import sys, torch; print('$name: torch', torch.__version__, 'on', sys.version)"
    "$python" -m pytest tests/loader/test_{like_torch,sharing,index_maps,resume,stateful,streams}.py \
        tests/loader/test_library_streams.py tests/samples/test_odd_samples.py tests/images \
        tests/streams tests/frameworks/test_frameworks.py::test_accelerate "$@" || status=1
done
exit $status
