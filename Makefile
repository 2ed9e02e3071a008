# The short commands. CMake does the building; docs/internals/testing.md has the targets.

# What the user typed reaches scripts/run through the environment, with nothing expanded.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT
MAKEOVERRIDES =

SECONDS = 30
PREFIX = /usr/local

.PHONY: install uninstall package test-package
.PHONY: all run web test test-web test-gpu test-metal webgpu test-webgpu interop bench sanitize tsan cross fuzz lint format clean
.NOTPARALLEL:

all:
	@scripts/setup build
	@scripts/build build

# Under sudo, scripts/setup would miss what it has fetched for the user, and fetch it again.
install:
	@[ -x build/ingle ] || scripts/setup build
	@scripts/build build
	@scripts/install '$(PREFIX)' '$(DESTDIR)'

uninstall:
	@scripts/install --undo '$(DESTDIR)'

package: all
	@scripts/setup package
	@scripts/package dist

test-package: all
	@scripts/setup test package shells
	@scripts/test-package

run:
	@$(MAKE) --no-print-directory all >&2
	@scripts/run

web:
	@scripts/setup wasm
	@scripts/web

test:
	@scripts/setup build test
	@scripts/build build -DINGLE_TESTS=ON
	@scripts/test build

test-web:
	@scripts/setup build test wasm browser
	@scripts/build build -DINGLE_TESTS=ON
	@scripts/test-web

test-gpu:
	@scripts/setup build test cuda gpu
	@scripts/build build -DINGLE_TESTS=ON -DINGLE_CUDA=ON
	@scripts/test-gpu

webgpu:
	@scripts/setup webgpu
	@scripts/fetch-wgpu

test-webgpu:
	@scripts/setup build test webgpu lavapipe
	@scripts/build build -DINGLE_TESTS=ON
	@scripts/test-webgpu

test-metal:
	@scripts/setup build test metal
	@scripts/build build -DINGLE_TESTS=ON
	@scripts/test-metal

interop:
	@scripts/setup build interop
	@scripts/build build
	@scripts/interop

bench:
	@scripts/setup build bench
	@scripts/build build -DINGLE_BENCH=ON >&2
	@python3 bench/compare.py $(ARGS)

sanitize:
	@scripts/setup build test sanitize
	@scripts/build build-sanitize -DINGLE_TESTS=ON -DINGLE_SANITIZE=address,undefined \
		-DINGLE_DEBUG_INFO=-g1
	@scripts/test build-sanitize -m "not slow"

tsan:
	@scripts/setup build test tsan
	@scripts/build build-tsan -DINGLE_TESTS=ON -DINGLE_SANITIZE=thread -DINGLE_CUDA=OFF \
		-DINGLE_DEBUG_INFO=-g1
	@scripts/test build-tsan -m threads $$(grep -l mark.threads tests/test_*.py)

cross:
	@scripts/setup build test cross
	@scripts/build build -DINGLE_TESTS=ON -DINGLE_SIMDE=ON
	@scripts/cross

fuzz:
	@scripts/setup build test fuzz
	@scripts/fuzz $(SECONDS) $(TARGETS)

lint:
	@scripts/setup build test lint
	@scripts/lint

format:
	@scripts/setup test lint
	@scripts/format

clean:
	rm -rf dist build build-lint build-sanitize build-tsan build-arm64 build-fuzz build-web
