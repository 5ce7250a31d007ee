PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: serve test breadth-test lint peft-test library-test model-test soak image-test cluster-test arm-test bench clean

serve: $(VENV)/.has-service
	$(BIN)/packwell serve $(ARGS)

# Bytecode is written first, or under PYTHONDONTWRITEBYTECODE each server would compile the source.
test: $(VENV)/.has-test
	$(BIN)/python -m compileall -q service kernels
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

breadth-test: $(VENV)/.has-test
	$(BIN)/python -m compileall -q service kernels
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal \
		-m 'breadth and not large and not soak' $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

peft-test: $(VENV)/.has-test $(VENV)/.has-export
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m peft $(ARGS)

library-test: $(VENV)/.has-test $(VENV)/.has-export
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m libraries $(ARGS)

model-test: $(VENV)/.has-test $(VENV)/.has-export
	$(BIN)/pytest -m large $(ARGS)

soak: $(VENV)/.has-test $(VENV)/.has-soak $(VENV)/.has-export
	$(BIN)/pytest -m soak $(ARGS)

image-test: $(VENV)/.has-test
	$(BIN)/pytest -m image $(ARGS)

cluster-test: $(VENV)/.has-test $(VENV)/.has-ray $(VENV)/.has-cluster
	$(BIN)/pytest -m cluster $(ARGS)

arm-test: $(VENV)/.has-test
	PYTHON=$(BIN)/python tests/arm.sh $(ARGS)

bench: $(VENV)/.has-bench $(VENV)/.has-export
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(VENV)/.has-service: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-service
	$(INSTALL) --editable '.[$*]'
	touch $@
