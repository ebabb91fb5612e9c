# Every target sets up .venv and builds what it needs. Only Python 3.10+ and a C++ compiler are assumed.
PYTHON ?= python3
VENV ?= .venv
# Or gpu, which also runs the tests on a GPU if there is one.
PADDLE ?= cpu
BIN := $(VENV)/bin
# Processes that share the tests. With 0, pytest runs them itself, as a debugger needs.
WORKERS ?= 2
# Not in pytest's settings, since some tests start pytest themselves.
IN_PARALLEL := -n $(WORKERS)

.PHONY: build setup demo test test-full test-install test-cuda test-cuda-wheel test-models lint format docs bench clean

build: $(VENV)/.has-examples
	@"$(BIN)/paddle-ext" build > /dev/null

setup: build $(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-finetune $(VENV)/.has-test-cuda $(VENV)/.has-docs

# make demo ARGS="--text book.txt --steps 3000"
demo: build
	@"$(BIN)/python" examples/train_gpt.py $(ARGS)

# Dozens of processes import the same files, so their bytecode is worth keeping.
test: export PYTHONDONTWRITEBYTECODE =
test: build $(VENV)/.has-test
ifeq ($(PADDLE),gpu)
	CUDA_VISIBLE_DEVICES=-1 "$(BIN)/python" -m pytest $(IN_PARALLEL) $(ARGS)
	"$(BIN)/python" -m pytest $(ARGS)
else
	"$(BIN)/python" -m pytest $(IN_PARALLEL) $(ARGS)
endif

test-full: build $(VENV)/.has-test $(VENV)/.has-test-full $(VENV)/.has-finetune
	"$(BIN)/python" -m pytest $(IN_PARALLEL) -m "slow or not slow" $(ARGS)

# Builds the wheel, and compiles it, the tutorial's package and some of Paddle's ops from nothing.
test-install: build $(VENV)/.has-test
	"$(BIN)/python" -m pytest -m "installs and not slow" $(ARGS)

SAME_IN_BOTH_WHEELS := test_rules test_fuse_norms_held test_sharding_rule test_partitioned_norms test_cuda_wheel_ops
# Runs the other tests of the passes and the partitioner again, with the ops that a CUDA wheel would choose.
test-cuda-wheel: export PYTHONDONTWRITEBYTECODE =
test-cuda-wheel: build $(VENV)/.has-test
	PADDLE_EXT_AS_CUDA_WHEEL=1 "$(BIN)/python" -m pytest $(IN_PARALLEL) unittests/passes unittests/sharding \
	  -k "$(SAME_IN_BOTH_WHEELS:%=not % and) not 4_ranks" $(ARGS)

# Needs nvcc, but no GPU.
test-cuda: $(VENV)/.has-test $(VENV)/.has-test-cuda
	"$(BIN)/python" -m pytest unittests/cuda/without_gpu $(ARGS)

# The models and Trainers of PaddleNLP and PaddleFormers, which stay out of .venv.
# They bring an older huggingface-hub, which lacks the pytest plugin that the newer one announces.
test-models: build $(VENV)/.has-test build/models/.installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=build/models "$(BIN)/python" -m pytest -p xdist.plugin $(IN_PARALLEL) unittests/models $(ARGS)

lint: build $(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-finetune
	"$(BIN)/python" tools/lint.py

format: $(VENV)/.has-lint
	"$(BIN)/python" tools/lint.py --fix

# A broken link or anchor fails the build. `.venv/bin/zensical serve` shows the site.
docs: $(VENV)/.has-docs
	"$(BIN)/zensical" build --clean --strict

# PyTorch, transformers and Open MPI join in if they are installed.
bench: build $(VENV)/.has-test $(VENV)/.has-finetune build/models/.installed
	rm -rf build/bench
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/training_step.py
	OMP_NUM_THREADS=2 "$(BIN)/python" benchmarks/training_step.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/two_rank_step.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/optimizer_step.py
	OMP_NUM_THREADS=2 "$(BIN)/python" benchmarks/optimizer_step.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/norms.py
	OMP_NUM_THREADS=2 "$(BIN)/python" benchmarks/norms.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/attention.py
	OMP_NUM_THREADS=2 "$(BIN)/python" benchmarks/attention.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/formulas.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/checkpoint.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/call_overhead.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/scaling.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/all_reduce.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/sharded_step.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/slow_link.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/sharded_model.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/many_ranks.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/passes.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/recompute.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/depth.py
	OMP_NUM_THREADS=1 "$(BIN)/python" benchmarks/partition.py
	"$(BIN)/python" benchmarks/package_build.py
	"$(BIN)/python" benchmarks/headline.py

clean:
	rm -rf build $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/.created
	@echo "Installing the packages for $* into $(VENV)"
	@"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --editable ".[$(PADDLE),$*]"
	@touch $@

build/models/.installed: unittests/models/requirements.txt | $(VENV)/.created
	rm -rf $(@D)
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --target $(@D) -r $<
	@touch $@

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10+ is needed: make PYTHON=...")'
	@$(PYTHON) -m venv $(VENV)
	@touch $@
