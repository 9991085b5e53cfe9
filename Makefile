# Each target installs what it lacks, then builds. docs/internals/development.md describes them.

# nproc would answer with OMP_NUM_THREADS, which trainers often set to 1.
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc)
PREFIX ?= /usr/local
UNITY ?= ON
export VENV_FOLDER = .venv
VENV = $(VENV_FOLDER)/bin

export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CTEST_PARALLEL_LEVEL := $(JOBS)
# Lets the package that the tests build reuse this tree's objects.
export CCACHE_BASEDIR := $(CURDIR)
# Container images often set this, and every process of the tests would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(PATH):$(CURDIR)/build/minio/bin:$(CURDIR)/build/seaweedfs/bin
MAKEFLAGS += --no-print-directory

CONFIGURE := cmake --log-level=WARNING --no-warn-unused-cli --preset
WITH_VENV = -DPython_EXECUTABLE="$(CURDIR)/$(VENV)/python" -DPython3_EXECUTABLE="$(CURDIR)/$(VENV)/python"
# A file stays in one process, so that its fixtures are made once.
PYTEST = $(VENV)/python -m pytest --numprocesses $(JOBS) --maxprocesses 8 --dist loadfile
CPP_FILES = $(shell find $(wildcard include src cli python tests benchmarks examples) \
                         -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
PYTHON_SOURCE = $(sort $(foreach folder,python examples benchmarks scripts, \
                  $(if $(shell find $(folder) -name '*.py' 2>/dev/null),$(folder))))
FILES ?= $(CPP_FILES)

.PHONY: build install demo test bench sanitize sanitize-parsers lint lint-cpp lint-python format clean \
        cuda-check gpu-bundle stand-in wheel release-check slow-tests each-file wheel-check all-models \
        floors tsan aarch64 test-engines engine-tests quick-vllm older-engines install-engines \
        first-release test-frameworks test-build release-build python-packages

build:
	@scripts/install_system.sh build
	@$(MAKE) release-build PARTS="-DPULSE_TESTS=OFF -DPULSE_PYTHON=OFF"

install: build
	cmake --install build/release --prefix "$(PREFIX)"

demo:
	@scripts/install_system.sh build python
	@scripts/install_python.sh bindings
	@$(MAKE) -j2 release-build python-packages EXTRA=transformers \
	  PARTS="-DPULSE_TESTS=OFF -DPULSE_PYTHON=ON"
	PYTHONPATH=python $(VENV)/python examples/demo.py $(if $(MODEL),--model "$$MODEL")

test: test-build
	ctest --preset release
	$(PYTEST) -m "not (slow or vllm or sglang)"

slow-tests: test-build
	@scripts/install_s3_server.sh seaweedfs
	$(PYTEST) -m "slow and not (vllm or sglang)"

# VLLM=0.34.0 and SGLANG=... choose releases other than those of scripts/external/.
ENGINES ?= vllm sglang
TESTS ?= tests/python/integrations
# In one process, because a server has several of its own, and its tests share it.
engine-tests:
	@scripts/install_system.sh build python test
	@scripts/install_python.sh bindings test
	@$(MAKE) -j2 release-build install-engines PARTS=-DPULSE_PYTHON=ON TARGETS="pulse_cli pulse_python"
	PULSE_REQUIRE_ENGINES=1 $(VENV)/python -m pytest $(TESTS) \
	  -m "($(subst $() , or ,$(strip $(ENGINES)))) $(if $(MARK),and $(MARK))"

# Each benchmark fails if it misses a target. The one of pauses needs an otherwise idle machine.
test-engines: engine-tests
	$(if $(filter vllm,$(ENGINES)),PYTHON=$(VENV)/python benchmarks/run engines.host)
	PYTHON=$(VENV)/python benchmarks/run engines.pause --engines $(ENGINES)

quick-vllm:
	@$(MAKE) engine-tests ENGINES=vllm MARK=in_ci

older-engines:
	@$(MAKE) engine-tests ENGINES=vllm VLLM=0.35.0
	@VLLM_RELOAD_MODE=direct $(MAKE) engine-tests ENGINES=vllm VLLM=0.34.0
	@$(MAKE) engine-tests ENGINES=sglang SGLANG=0.5.23 \
	  TESTS=tests/python/integrations/test_sglang_other_release.py

install-engines:
	@$(VENV)/python scripts/install_external.py $(ENGINES) >/dev/null

# Each folder of tests/frameworks runs in the environment of scripts/external/ that has its name.
FRAMEWORKS ?= $(notdir $(patsubst %/__init__.py,%,$(wildcard tests/frameworks/*/__init__.py)))
test-frameworks:
	@scripts/install_system.sh build python test
	@scripts/install_python.sh bindings test
	@$(MAKE) -j2 release-build install-engines ENGINES=vllm PARTS=-DPULSE_PYTHON=ON \
	  TARGETS="pulse_cli pulse_python"
	@failed=0; for name in $(FRAMEWORKS); do \
	  python=$$($(VENV)/python scripts/install_external.py $$name) && \
	    PULSE_REQUIRE_ENGINES=1 $$python -m pytest tests/frameworks/$$name || failed=1; \
	done; exit $$failed

test-build:
	@scripts/install_system.sh build python test
	@scripts/install_python.sh bindings
	@scripts/install_s3_server.sh
	@$(MAKE) -j2 release-build python-packages EXTRA=test \
	  PARTS="-DPULSE_TESTS=ON -DPULSE_PYTHON=ON"

bench:
	@scripts/install_system.sh build python
	@scripts/install_python.sh bindings
	@$(MAKE) -j2 release-build python-packages EXTRA=bench \
	  PARTS="-DPULSE_TESTS=OFF -DPULSE_PYTHON=ON"
	cmake --build --preset release --target codec_bench
	$(if $(CACHE),PULSE_BENCH_FOLDER="$$CACHE") PYTHON=$(VENV)/python benchmarks/run codecs.compare \
	  --plot build/bench/codecs.svg $(if $(GB),--gigabytes "$$GB") $(if $(ROUNDS),--rounds "$$ROUNDS") \
	  $(if $(OLD),"$$OLD") $(if $(NEW),"$$NEW")

sanitize sanitize-parsers:
	@scripts/install_system.sh build python test clang
	@scripts/install_python.sh
	@scripts/install_s3_server.sh
	$(CONFIGURE) $@ -DPULSE_UNITY=$(UNITY) $(WITH_VENV)
	cmake --build --preset $@
	ctest --preset $@

# NVRTC is PyTorch's if .venv has it, and else the CUDA toolkit's.
NVRTC ?= $(firstword $(wildcard $(VENV_FOLDER)/lib/*/site-packages/nvidia/*/lib/libnvrtc.so.* \
                                /usr/local/cuda/lib64/libnvrtc.so))
cuda-check:
	@test -n "$$OLD" -a -n "$$NEW" || { echo "Usage: make cuda-check OLD=... NEW=..." >&2; exit 2; }
	@rm -f build/cuda-check/patch
	@$(MAKE) stand-in ALSO=cuda_check
	build/release/bin/cuda_check "$$OLD" "$$NEW" build/cuda-check/patch $(NVRTC)

gpu-bundle: stand-in wheel
	scripts/gpu_bundle.sh

stand-in:
	@scripts/install_system.sh build
	@test -f build/release/build.ninja || $(CONFIGURE) release -DPULSE_TESTS=OFF -DPULSE_UNITY=$(UNITY)
	cmake --build --preset release --target cuda_stand_in $(ALSO)

release-check:
	@$(MAKE) -j1 --keep-going slow-tests test-engines older-engines test-frameworks all-models \
	  first-release sanitize each-file wheel-check floors tsan aarch64

first-release: test-build
	scripts/build_first_release.sh
	$(VENV)/python -m pytest tests/first_release

wheel:
	scripts/build_wheel.sh

wheel-check: wheel
	@scripts/install_system.sh build python test
	@scripts/install_s3_server.sh
	@scripts/install_python.sh bindings pytest
	@scripts/install_wheel_check.sh
	$(VENV)/python -m pytest tests/wheel

FLOOR_TESTS = $(addprefix tests/python/,test_connecting.py test_golden.py test_live_models.py \
  test_modules.py test_patch_calls.py test_sharded.py test_transformers_models.py same_model \
  integrations/test_async_grpo.py integrations/test_trainer_callback.py \
  loco/test_calls.py loco/test_replicas.py rl/test_decoding.py rl/test_learner.py rl/test_proof.py)
# The first itself uses a later property of DeviceMesh. The second calls a model under FSDP2 on a CPU.
NEED_LATER_RELEASES = test_offloaded_shards or (gives_the_trainers_logits and fsdp2)
floors:
	@scripts/install_system.sh build python test
	@scripts/install_s3_server.sh
	@scripts/install_python.sh bindings
	@PYTHON=$(VENV)/python VENV_FOLDER=build/floors scripts/install_python.sh floors
	@$(MAKE) release-build PARTS=-DPULSE_PYTHON=ON TARGETS="pulse_cli pulse_python"
	build/floors/bin/python -m pytest $(FLOOR_TESTS) -k "not ($(NEED_LATER_RELEASES))"

all-models:
	@scripts/install_system.sh build python test
	@scripts/install_python.sh bindings test
	@$(MAKE) release-build PARTS=-DPULSE_PYTHON=ON TARGETS="pulse_cli pulse_python"
	PULSE_ALL_MODELS=1 $(PYTEST) tests/python/same_model

# ThreadSanitizer cannot start where the kernel randomises more than 28 bits of an address.
tsan:
	@scripts/install_system.sh build python test clang
	@scripts/install_python.sh
	@scripts/install_s3_server.sh
	$(CONFIGURE) tsan -DPULSE_UNITY=$(UNITY) $(WITH_VENV)
	cmake --build --preset tsan
	$(shell setarch -R true 2>/dev/null && echo setarch -R) ctest --preset tsan

# The native build is what the Arm program is compared with.
aarch64:
	@scripts/install_system.sh build python test aarch64
	@scripts/install_sysroot.sh
	@scripts/install_python.sh bindings pytest
	$(CONFIGURE) aarch64 -DPULSE_UNITY=$(UNITY)
	cmake --build --preset aarch64
	ctest --preset aarch64
	$(CONFIGURE) release -DPULSE_PYTHON=ON -DPULSE_UNITY=$(UNITY) $(WITH_VENV)
	cmake --build --preset release --target pulse_cli pulse_python
	PULSE_BIN=build/aarch64/bin/pulse-in-qemu $(VENV)/python -m pytest tests/aarch64 \
	  tests/e2e/test_formats.py

lint: lint-cpp lint-python

lint-cpp:
	@scripts/install_system.sh build python test clang
	@scripts/install_python.sh bindings
	@echo clang-format && clang-format --dry-run --Werror $(FILES)
	$(CONFIGURE) lint
	@echo clang-tidy && $(VENV)/python scripts/tidy.py --jobs $(JOBS) $(filter %.cpp,$(FILES))

each-file:
	@scripts/install_system.sh build python test clang
	@scripts/install_python.sh bindings
	$(CONFIGURE) lint
	$(VENV)/python scripts/compile_alone.py --jobs $(JOBS) $(filter %.cpp,$(FILES))

lint-python:
	@scripts/install_system.sh python
	@scripts/install_python.sh lint test
	$(VENV)/ruff format --check .
	$(VENV)/ruff check .
	$(VENV)/mypy $(PYTHON_SOURCE)

format:
	@scripts/install_system.sh python clang
	@scripts/install_python.sh lint
	@clang-format -i $(FILES)
	$(VENV)/ruff format .

clean:
	rm -rf build python/pulse_rl/*.so

# The two halves of a set-up, which run side by side: one waits for the network, one for the cores.
release-build:
	$(CONFIGURE) release $(PARTS) -DPULSE_UNITY=$(UNITY) $(WITH_VENV)
	cmake --build --preset release $(if $(TARGETS),--target $(TARGETS))
	cmake --install build/release --component program --prefix build

python-packages:
	@scripts/install_python.sh $(EXTRA)
