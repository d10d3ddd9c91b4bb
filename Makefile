PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
NATIVE = $(MAKE) --no-print-directory -s -j$(JOBS) -C custom_ops
# As pip does for a wheel. Where Python may not write bytecode itself, each start would compile the sources again.
BYTECODE = $(PYTHON) -m compileall -q briskbert

.PHONY: all install demo test test-slow test-slurm test-gpu test-native test-install test-ipu lint sanitize bench docs clean

all:  # libengine.so and custom_ops.so
	@$(NATIVE)
	@$(BYTECODE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	@touch $@

# The .pth file puts this checkout on the environment's path, so that `import briskbert` works from any folder.
install: $(VENV)/requirements.installed
	@pwd > "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/briskbert.pth"
	@$(NATIVE) --keep-going || echo "A library did not build, so its work runs on the slower, plain PyTorch ops."
	@$(BYTECODE)

demo: install
	$(BIN)/python bert.py --config configs/pretrain_tiny.json

test: $(VENV)/requirements-dev.installed all
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not slurm"

test-slow: $(VENV)/requirements-dev.installed all
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

# Starts a private SLURM on this machine. It needs slurm-wlm, munge and openmpi-bin.
test-slurm: $(VENV)/requirements-dev.installed all
	$(BIN)/python -m pytest -q -m slurm tests/slurm

# Checks the GPU path against the CPU, and then times it against transformers.
test-gpu: $(VENV)/requirements-dev.installed all
	$(BIN)/python -m tests.check_gpu

# The libraries for Arm under qemu, the engine's threads under ThreadSanitizer, and builds with clang and for macOS.
test-native: $(VENV)/requirements-dev.installed
	$(MAKE) --no-print-directory -s -j$(JOBS) -C tests/native ZIG="$(abspath $(BIN))/python -m ziglang"

# From a wheel, an sdist and a git URL, and without a compiler.
test-install:
	PYTHON=$(PYTHON) bash tests/install.sh

# The PopART tests against the real SDK. Source its enable script first.
test-ipu: $(VENV)/requirements-dev.installed all
	POPART_IS_REAL=1 POPART_PYTHON=$${POPART_PYTHON:-python3.8} $(BIN)/python -m pytest -q tests/popart_backend

lint: $(VENV)/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(NATIVE) --always-make EXTRA=-Werror
	[ "$$(uname)" != Linux ] || TRITON_CACHE_DIR=build/triton $(BIN)/python -m tests.compile_triton

# The kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer. Python itself never frees all it holds.
# On x86, plain C++ stands for AVX-512, VNNI, BF16 and AMX in this build, so their kernels are tested on any CPU with AVX2.
sanitize: $(VENV)/requirements-dev.installed
	$(NATIVE) OUT=../build/sanitize/custom_ops.so BUILD=../build/sanitize OPTIMISE=-O1 \
		FLAGS_avx512="-mavx2 -mfma -Wno-psabi" \
		EXTRA="-I../tests/native/software -fsanitize=address,undefined -fno-sanitize-recover=all"
	BRISKBERT_CUSTOM_OPS="$(CURDIR)"/build/sanitize/custom_ops.so ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest -q -n 2 --capture=sys tests/kernels -k "not triton"

bench: $(VENV)/requirements-bench.installed all
	$(BIN)/python -m benchmarks $(BENCH)

docs: $(VENV)/requirements.installed
	$(BIN)/python -m briskbert.config.reference > docs/options.md
	$(BIN)/python -m briskbert.tasks.reference > docs/layouts.md

clean:
	rm -rf build custom_ops.so libengine.so
