# shellcheck shell=sh
# Read by every script: moves to the repository's root and finds the tools.

cd "$(dirname "$0")/.." || exit

# Homebrew leaves these off the search paths, because macOS has its own.
if [ "$(uname)" = Darwin ] && command -v brew >/dev/null; then
    kegs=$(brew --prefix)/opt
    PATH=$PATH:$kegs/llvm/bin
    PKG_CONFIG_PATH=${PKG_CONFIG_PATH:+$PKG_CONFIG_PATH:}$kegs/libedit/lib/pkgconfig
    PKG_CONFIG_PATH=$PKG_CONFIG_PATH:$kegs/sqlite/lib/pkgconfig
    export PKG_CONFIG_PATH="$PKG_CONFIG_PATH:$kegs/curl/lib/pkgconfig"
fi

test_cache=${INGLE_TEST_CACHE:-$HOME/.cache/ingle-tests}
export VENV="$test_cache/venv" INTEROP_VENV="$test_cache/interop-venv"
# Without their bytecode, the oracles are compiled again by every process that imports them.
unset PYTHONDONTWRITEBYTECODE

# scripts/setup puts NVIDIA's tools here if the machine has none, or ones that are too old.
cuda_tools=$test_cache/cuda
for tools in "$cuda_tools"/lib/python*/site-packages/nvidia/cu13/bin; do PATH=$tools:$PATH; done
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin:/opt/cuda/bin

say() {
    printf '%s\n' "$*" >&2
}

fail() {
    say "$@"
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

cores() {
    OMP_NUM_THREADS="" nproc 2>/dev/null || getconf _NPROCESSORS_ONLN
}

# What tells Vulkan's loader of Mesa's software driver.
lavapipe_manifest() {
    find /usr/share/vulkan/icd.d -name "lvp_icd.$(uname -m).json" -o -name lvp_icd.json | grep -m 1 .
}

# The clang that has libFuzzer, which Apple's lacks.
fuzz_compiler() {
    echo "${kegs:+$kegs/llvm/bin/}clang"
}

# The clang that makes WebAssembly, which Apple's does not.
wasm_compiler() {
    echo "${WASM_CC:-$(fuzz_compiler)}"
}

# Lists the project's files whose names match the extended regular expression $1.
sources() {
    find . \( -path './build' -o -path './build-*' -o -name '.?*' \) -prune -o -type f -print |
        cut -c3- | grep -E "$1" | sort
}

# Configures the build folder $1; further arguments go to CMake, as does $CMAKE_ARGS.
configure() {
    folder=$1
    shift
    [ -f "$folder/CMakeCache.txt" ] || set -- -G Ninja "$@"
    mkdir -p "$folder"
    # shellcheck disable=SC2086 # CMAKE_ARGS is a list
    cmake -S . -B "$folder" "$@" ${CMAKE_ARGS:-} >"$folder/configure.log" ||
        fail "$(cat "$folder/configure.log")"
}
