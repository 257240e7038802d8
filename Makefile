PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-quick test-long lint test-integration test-launchers test-ray test-network test-compose test-gpu soak bench bench-across-machines bench-local-steps bench-frameworks

setup: .venv/.has-test

# One stamp for each extra that has been installed.
.venv/.has-%: pyproject.toml setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

demo: setup
	$(BIN)/hogwild a3c --env CartPole-v1 --workers 2

# Two processes, a file at a time, since the tests of a file share a server.
# Idle OpenMP threads spin, and two runs of tests on two cores would keep each other waiting.
IN_TWO_PROCESSES := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile
test: setup
	$(IN_TWO_PROCESSES)

test-long: setup
	$(IN_TWO_PROCESSES) -m long

# Leaves out the tests that kill servers, launch workers or wait for timers.
test-quick: setup
	$(BIN)/pytest --quick

# mypy, import-linter and editors find the parts only inside hogwild/. Git ignores these links, and no build uses them.
hogwild/%:
	ln -s ../$* $@

lint: setup hogwild/protocol hogwild/engine hogwild/server hogwild/worker
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p hogwild
	$(BIN)/lint-imports

# The frameworks' tests run again under the oldest versions that pyproject.toml allows.
OLDEST_FRAMEWORKS := lightning==2.5.0.post0 transformers==5.20.0
FRAMEWORK_TESTS := $(patsubst %,tests/integration/test_%.py,lightning transformers shared_steps own_parts barriers \
	tables stored_bookmarks epoch_hooks)
test-integration: setup .venv/.has-integration
	$(BIN)/pytest -m integration tests/integration
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/oldest $(OLDEST_FRAMEWORKS)
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -m integration $(FRAMEWORK_TESTS)

# Needs root, and Debian's slurmctld, slurmd, munge and openmpi-bin. srun listens on every interface, so it gets a
# network namespace; the second address is there because glibc resolves no name for a machine with only 127.0.0.1. 
# The process namespace keeps daemons from outliving the run.
test-launchers: setup
	unshare --net --pid --fork --mount-proc sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && $(BIN)/pytest -m launchers'

test-ray: setup .venv/.has-ray
	$(BIN)/pytest -m ray

# These two make network namespaces, so they need root.
test-network: setup
	$(BIN)/pytest -m network

SOAK_MINUTES ?= 20
soak: setup
	$(BIN)/python tests/chaos.py --kills 800
	$(BIN)/python tests/chaos.py --kills 200 --seed 1 --secret
	NUMBA_CPU_NAME=x86-64-v3 $(BIN)/python tests/chaos.py --kills 100 --seed 2
	$(BIN)/python tests/chaos_share.py --kills 100
	$(BIN)/python tests/chaos_launcher.py
	$(BIN)/python tests/soak.py --minutes $(SOAK_MINUTES)

test-compose:
	$(PYTHON) tests/compose.py

# It fails, rather than skipping everything, where torch finds no GPU.
test-gpu: setup .venv/.has-integration
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device')"
	$(BIN)/pytest -m gpu tests/worker/test_cuda.py tests/integration
	$(BIN)/python benchmarks/gpu.py

FASHION_MNIST ?= /usr/share/datasets/fashion-mnist
bench: .venv/.has-bench
	$(BIN)/python benchmarks/whole_job.py "$(FASHION_MNIST)"
	$(BIN)/python benchmarks/slow_worker.py
	$(BIN)/python benchmarks/step_time.py
	$(BIN)/python benchmarks/growth.py clients
	$(BIN)/python benchmarks/starts.py
	$(BIN)/python benchmarks/compile_profile.py
	$(BIN)/python benchmarks/real_models.py
	$(BIN)/python benchmarks/bare_kernels.py
	$(BIN)/python benchmarks/staleness_cost.py
	$(BIN)/python benchmarks/step_profile.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/serving.py

# Makes network namespaces, so needs root.
bench-across-machines: .venv/.has-bench
	$(BIN)/python benchmarks/across_machines.py "$(FASHION_MNIST)"

# Makes network namespaces, so needs root. SHAKESPEARE is the path of Tiny Shakespeare's input.txt.
bench-local-steps: .venv/.has-bench
	$(BIN)/python benchmarks/local_steps.py "$(SHAKESPEARE)"

bench-frameworks: .venv/.has-bench
	$(BIN)/python benchmarks/frameworks.py "$(SHAKESPEARE)"
