#!/usr/bin/env bash
# Runs the kernel and operator tests on an emulated 64-bit Arm CPU.
# Needs Debian 12 with its package qemu-user. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

root=${XDG_CACHE_HOME:-$HOME/.cache}/packwell-arm
# These two files decide what is installed, so a change to either installs it again.
wanted=$(cat tests/arm.sh constraints.txt | sha256sum)
if ! grep -sqxF "$wanted" "$root/ready"; then
    rm -rf "${root:?}/site"
    mkdir -p "$root"/lists/partial "$root"/archives/partial
    touch "$root/status"
    apt=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
         -o Dir::State::Lists="$root/lists" -o Dir::State::Status="$root/status"
         -o Dir::Cache="$root" -o APT::Sandbox::User="$(id -un)")
    apt-get "${apt[@]}" update
    apt-get "${apt[@]}" install --download-only --yes --no-install-recommends python3.11 libstdc++6
    for package in "$root"/archives/*.deb; do dpkg --extract "$package" "$root/system"; done
    "${PYTHON:-python3}" -m pip install --quiet --constraint constraints.txt --target "$root/site" \
        --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        blake3 httpx hypothesis numba onnx orjson prometheus-client pydantic \
        pysimdjson pytest safetensors
    echo "$wanted" > "$root/ready"
fi

# Left out: other targets, which the host tests faster, and child processes, which are not emulated.
native="not (lowered or generic or test_targets or subprocess)"
[ $# -gt 0 ] || set -- tests/kernels tests/operators -k "$native" -m "not large and not soak"
# Pointer authentication is very slow to emulate, and no kernel uses it.
# Naming the target makes the tests fail, and not shrink, if it goes undetected.
export PACKWELL_TARGET=neon
PYTHONPATH=kernels:service:$root/site exec qemu-aarch64 -cpu max,pauth=off -L "$root/system" \
    "$root/system/usr/bin/python3.11" -m pytest -p no:cacheprovider "$@"
