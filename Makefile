SHELL := bash
.SHELLFLAGS := -o pipefail -c
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: quickstart test test-slow benchmarks lint install gpu-wheels gpu-check gpu-rehearsal

quickstart: install
	$(BIN)/norglm quickstart

test: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not (slow or full or gpu)"

test-slow: install
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not gpu"

# Hours on two cores. It runs the multi-seed and full-size tests, and then each benchmark alone.
BENCHMARKS ?= time-to-loss pretrain finetune chat dpo rlhf evaluate noreval harms decode annotate corpus commands memory embeddings pre-tokenizers context
benchmarks: install
	$(BIN)/pytest -m "full and not gpu"
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks $$name --out runs/benchmarks/$$name.json || exit; done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt .python-version
	python$(file < .python-version) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# The GPU check uses $(PYTHON) as it is, with no network and no .venv. docs/performance.md explains it.
PYTHON ?= python3
WHEELS ?= wheels
FIGURES ?= runs/gpu-check
TIME_LIMIT ?= 560
GPU_PYTHON_VERSION ?= 3.12
PLATFORMS := $(foreach tag,manylinux2014 manylinux_2_28,--platform $(tag)_$(shell uname -m))
GPU_CHECK = PYTHONPATH=$(CURDIR):$(abspath $(WHEELS)/site)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu_check \
	--out $(FIGURES) $(if $(CORPUS),--corpus $(CORPUS)) $(if $(ARTICLES),--articles $(ARTICLES)) \
	$(foreach part,$(PARTS),'$(part)')

# Run this where there is a network. It fetches what a PyTorch container usually lacks.
gpu-wheels: install
	$(BIN)/pip wheel --quiet --no-deps --constraint constraints.txt --wheel-dir $(WHEELS) deepspeed
	$(BIN)/pip download --quiet --constraint constraints.txt --dest $(WHEELS) --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) $(PLATFORMS) \
		einops hjson joblib msgpack nvidia-ml-py py-cpuinfo pydantic ruamel.yaml xxhash
	$(BIN)/pip download --quiet --constraint constraints.txt --dest $(WHEELS) --only-binary :all: --no-deps \
		--python-version $(GPU_PYTHON_VERSION) $(PLATFORMS) \
		backports.zstd datasets dill fastokens isal multiprocess orjson peft python-calamine trl \
		colorama lxml portalocker rapidfuzz sacrebleu tabulate

$(WHEELS)/site: $(wildcard $(WHEELS)/*.whl)
	$(if $^,$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $@ $^)

gpu-check: $(WHEELS)/site
	$(GPU_CHECK) --time-limit $(TIME_LIMIT)

gpu-rehearsal: $(WHEELS)/site
	$(GPU_CHECK) --rehearse --time-limit 3600
