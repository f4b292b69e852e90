VENV ?= .venv
PYTHON ?= python$(shell cat .python-version)
BIN := $(VENV)/bin

TABLES := hdsd-imagenet100 hdsd-cifar100 hdsd-imagenet-r hdsd-ablation hdsd-quantile hdsd-choices
TABLES += inf-ssm-comparison inf-ssm-plug-in inf-ssm-blocks

.PHONY: install demo test gpu-check lint format $(TABLES)

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/cl-lightning fit --config digits.yaml

$(TABLES): install
	$(BIN)/python benchmarks/tables.py $@ $(ARGS)

test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal

# It installs nothing, so that it runs without a network: in the venv if there is one, and else in PYTHON's environment.
gpu-check:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
