PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# torchvision needs a torch of its own, so the zoo and the benchmarks have a second environment.
VISION ?= .venv-vision
PACKAGE := pyproject.toml src/gradtap/_measure/moments.c

.PHONY: demo test test-slow test-device-thread lint faults field ops zoo bench bench-attribution matrix install-check

demo: $(VENV)/.base
	$(BIN)/gradtap demo

test: lint
	$(BIN)/python tests/browser.py
	$(BIN)/pytest -q -n 2 --dist loadgroup

# Several processes, large libraries, very long graphs and more random programs: too slow for `make test`.
test-slow: $(VENV)/.slow
	$(BIN)/pytest -q tests/slow
	EXAMPLES=1000 $(BIN)/pytest -q tests/test_random_programs.py

# Every backward runs on another thread, as on a GPU.
test-device-thread: $(VENV)/.test
	$(BIN)/python tests/browser.py
	$(BIN)/pytest -q -n 2 --dist loadgroup -p simdevice.device_thread

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

faults: $(VENV)/.test
	$(BIN)/python benchmarks/faults.py

field: $(VENV)/.test
	$(BIN)/python benchmarks/field.py

ops: $(VENV)/.test
	$(BIN)/python benchmarks/ops.py

zoo: $(VISION)/.ready $(VENV)/.test
	$(VISION)/bin/python benchmarks/zoo.py
	$(VISION)/bin/python benchmarks/zoo_split.py
	$(BIN)/python benchmarks/field.py 'with_*'

bench: $(VISION)/.ready $(VENV)/.test
	$(VISION)/bin/python benchmarks/speed.py
	$(BIN)/python tests/browser.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/split_speed.py
	$(BIN)/python benchmarks/check_speed.py
	$(BIN)/python benchmarks/device.py

bench-attribution: $(VISION)/.ready
	$(VISION)/bin/python benchmarks/attribution.py

matrix:
	$(PYTHON) tools/matrix.py

install-check:
	$(PYTHON) tools/install_check.py

$(VENV)/.base: $(PACKAGE) requirements/base.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements/base.txt -e .
	touch $@

$(VENV)/.test: $(VENV)/.base requirements/test.txt requirements/oracles.txt
	$(BIN)/pip install -q -r requirements/base.txt -r requirements/test.txt -r requirements/oracles.txt
	$(BIN)/pip install -q --no-deps zennit==0.5.1
	touch $@

$(VENV)/.slow: $(VENV)/.test requirements/slow.txt
	DS_BUILD_OPS=0 $(BIN)/pip install -q -r requirements/base.txt -r requirements/slow.txt
	touch $@

$(VISION)/.ready: $(PACKAGE) requirements/vision.txt
	$(PYTHON) -m venv $(VISION)
	$(VISION)/bin/pip install -q -r requirements/vision.txt -e .
	touch $@
