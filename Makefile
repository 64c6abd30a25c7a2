PYTHON ?= python3
PYTHON312 ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12.*/bin/python3.12) python3.12)
BIN := .venv/bin
# The release of PyTorch that the checks run on.
TORCH ?= torch==2.13.0
TORCHVISION ?= torchvision==0.28.0
# Most tests keep one core busy, so two run at once. To run them in one process: make test WORKERS=0
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist worksteal

.PHONY: demo test test-all test-oldest test-triton test-ray soak soak-ray sanitize zoo zoo-vision gpu-wheels gpu-check gpu-rehearse gpu-compile lint wheel clean

demo: .venv/.installed
	$(BIN)/python examples/quickstart.py

test: .venv/.installed
	$(PYTEST)

test-all: .venv/.integrations
	$(PYTEST) -m "heavy or not heavy"
	$(MAKE) soak
	$(MAKE) sanitize
	$(MAKE) test-triton
	$(MAKE) test-ray
	$(MAKE) gpu-rehearse
	$(MAKE) zoo

# The oldest releases that pyproject.toml allows.
OLDEST := torch==2.10.0 transformers==5.5.3 triton==3.6.0
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest -n $(WORKERS) --dist worksteal

# A real server under a mixed load. On a real model: make soak SOAK_FLAGS="--model NAME"
SOAK_FLAGS ?=
soak: .venv/.installed
	$(BIN)/python -m tests.scripts.soak $(SOAK_FLAGS)

# The kernels under GCC's AddressSanitizer and UBSan. Python is not built with them, so their runtime is preloaded, with
# the C++ library whose exceptions it hooks. A report ends the process, so pytest must not hold back what C writes.
SANITIZED := LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
SANITIZE_TESTS ?= tests/backends/cpu
sanitize: .venv/.installed
	$(SANITIZED) $(BIN)/python -m pytest -p tests.support.sanitized --capture=sys -m "heavy or not heavy" \
		-k "not neon" $(SANITIZE_TESTS)

# A real Triton Inference Server. It needs NumPy 1 and Python 3.12, so it has an environment of its own.
TRITON_PYTHON ?= $(PYTHON312)
test-triton: .venv-pytriton/.installed
	.venv-pytriton/bin/pytest -m "heavy or not heavy" tests/shim/test_triton_exporter.py tests/shim/test_triton_server.py

# A real Ray cluster. Ray asks outside addresses, so it runs in a network namespace that has nothing but loopback. It has
# an environment of its own, since it brings uvloop, which every other server would then use.
ISOLATED := .venv-ray/bin/python -m tests.support.namespace .venv-ray/bin/python
test-ray: .venv-ray/.installed
	$(ISOLATED) -m pytest -m "heavy or not heavy" tests/replicas
	RAY_SERVE_ENABLE_HA_PROXY=1 $(ISOLATED) -m pytest -m heavy -k example_config tests/replicas

soak-ray: .venv-ray/.installed
	$(ISOLATED) -m tests.scripts.ray_soak $(SOAK_FLAGS)

# Every model type of transformers, into the tables in docs/getting-started. For some text types only: make zoo TYPES="mamba qwen3_moe"
TYPES ?=
zoo: .venv/.installed
	$(BIN)/python -m tests.scripts.zoo $(TYPES)
	$(if $(TYPES),,$(MAKE) zoo-vision)

# The image-text types. What their processors import stays out of .venv, in which the tests run without torchvision.
zoo-vision: .venv/.installed
	test -d .zoo_cache/site || $(BIN)/pip install --quiet --no-deps --target .zoo_cache/site "$(TORCHVISION)" timm num2words
	PYTHONPATH=.zoo_cache/site $(BIN)/python -m tests.scripts.zoo_vision $(TYPES)

# What a GPU machine with only the PyTorch stack lacks. Copy .gpu-wheels there with the checkout.
gpu-wheels:
	$(PYTHON) benchmarks/gpu_wheels.py collect

# This needs no network, and changes no Python environment. It uses .venv if `make test` has made one.
GPU_CHECK_FLAGS ?=
gpu-check:
	$(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(GPU_CHECK_FLAGS)

# All that can be proved of the CUDA backend without a GPU, with that machine's packages and the wheels alone.
# The first command unpacks the wheels, as it would there, and runs the tests of the verdict.
REHEARSAL := CUDA_VISIBLE_DEVICES= .venv-gpu/bin/python
GPU_TESTS ?= tests/backends/test_strict_interpreter.py tests/backends/cuda
gpu-rehearse: .venv-gpu/.installed gpu-wheels
	$(REHEARSAL) benchmarks/gpu_check.py --rehearse --output .venv-gpu/gpu-check.json
	PYTHONPATH=$(CURDIR):$(CURDIR)/.gpu-site $(REHEARSAL) -m pytest -n $(WORKERS) --dist worksteal \
		-m "heavy or not heavy" --deselect tests/backends/cuda/test_gpu_verdict.py $(GPU_TESTS)

# The kernels' machine code from that machine's Triton, which alone is put in front of .venv.
gpu-compile: .venv/.installed .venv-gpu-triton/.installed
	PYTHONPATH=$(CURDIR)/.venv-gpu-triton $(BIN)/pytest -m "compiles_ahead and not heavy" tests/backends/cuda

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# A wheel in dist/ with the kernels of every instruction set, tagged with the oldest glibc that they run on. It holds no
# OpenMP runtime, because the kernels must share PyTorch's.
wheel:
	$(PYTHON) -m venv .venv-wheel
	.venv-wheel/bin/pip install --quiet auditwheel build patchelf
	rm -rf build/wheel dist/*.whl
	AUTODEPLOY_STRICT_BUILD=1 .venv-wheel/bin/python -m build --outdir build/wheel
	PATH="$(CURDIR)/.venv-wheel/bin:$$PATH" auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

clean:
	rm -rf .venv .venv-* .gpu-wheels .gpu-site build dist *.egg-info autodeploy/backends/cpu/*.so

# Installing compiles the C kernels, so it is repeated when they change.
INSTALL_INPUTS := pyproject.toml setup.py autodeploy/backends/cpu/build.py $(wildcard autodeploy/backends/cpu/csrc/*)
.venv/.installed: $(INSTALL_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# Only heavy tests need these.
.venv/.integrations: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev,integrations]"
	touch $@

.venv-oldest/.installed: $(INSTALL_INPUTS)
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(OLDEST) --editable ".[dev,vision]"
	touch $@

.venv-pytriton/.installed: $(INSTALL_INPUTS)
	test -x $(@D)/bin/pip || $(TRITON_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "$(TORCH)" --editable ".[pytriton]" peft pytest
	touch $@

.venv-ray/.installed: $(INSTALL_INPUTS)
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "$(TORCH)" --editable ".[ray]" openai peft pytest
	touch $@

.venv-gpu/.installed: benchmarks/gpu_machine.txt
	$(PYTHON312) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

.venv-gpu-triton/.installed: benchmarks/gpu_machine.txt | .venv/.installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) $$(grep ^triton== $<)
	touch $@
