MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PROCESSES := 2
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
ifeq ($(HAS_GPU),0)
# A file's tests share their servers, so each file stays in one process. On a GPU all run in one,
# since some fill the card.
PARALLEL ?= -n $(PROCESSES) --dist loadfile
EXTRAS := dev
TORCH := torch==2.13.0
else
EXTRAS := dev,cuda
TORCH := torch
FLASHINFER := flashinfer-python==0.7.8
endif
# With several threads each, the processes would spin while they wait for each other's cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

.PHONY: serve test test-faults test-all lint

serve: .venv/installed
	$(BIN)/quire serve $(MODEL) $(ARGS)

# Many of these wait on a server, so a third process keeps two cores busy.
test: PROCESSES := 3
test: .venv/installed
	$(PYTEST) -m "not slow" $(ARGS)

# Files with few tests would otherwise start last, and the soak would run on alone.
test-faults: .venv/installed
	$(PYTEST) -m fault --no-loadscope-reorder $(ARGS)

test-all: .venv/installed
	$(PYTEST) $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$(EXTRAS)]"
ifdef FLASHINFER
	$(BIN)/pip install --quiet --no-deps $(FLASHINFER) \
		|| echo "FlashInfer did not install, so attention will run on Triton"
endif
	touch $@
