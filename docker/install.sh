#!/bin/sh
# Installs packwell from the current directory into a new virtual environment that holds no pip.
set -eu
target=$1

if ls docker/wheels/*.whl >/dev/null 2>&1; then
    export PIP_NO_INDEX=1 PIP_FIND_LINKS="$PWD/docker/wheels"
fi

python3 -m venv /tmp/installer
python3 -m venv --without-pip "$target"
/tmp/installer/bin/pip --python "$target/bin/python" install \
    --no-cache-dir --disable-pip-version-check --only-binary :all: --no-compile \
    --constraint constraints.txt .

# The libraries' own test suites are never imported.
cd "$target"/lib/python3*/site-packages
rm -rf onnx/backend/test
find numba numpy llvmlite -type d -name tests -prune -exec rm -rf {} +

# A read-only root cannot cache bytecode, and a start without it is several times slower.
"$target/bin/python" -m compileall -q -j 0 --invalidation-mode unchecked-hash .
