PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PEERS := .venv-bench
SAMPLE := examples/sample/shapes_obb.onnx
NATIVE_SOURCES := $(shell find plugins -type f)
NATIVE_CODE = $(shell find plugins tests/native -type f \( -name '*.[ch]pp' -o -name '*.h' -o -name '*.cu*' \))

.PHONY: setup demo test test-all lint format generate bench bench-gpu clean

setup: $(INSTALLED)

# The CPU library is compiled at install, so a change under plugins/ installs again.
$(INSTALLED): pyproject.toml $(NATIVE_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev,rtx]"
	$(BIN)/python -c "from boxforge.native.toolchain import find_nvcc; find_nvcc()" 2>/dev/null \
		|| $(BIN)/python -m pip install --quiet --editable ".[nvcc]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python -m examples.sample.scenes out/scenes --count 16
	$(BIN)/boxforge convert $(SAMPLE) --images out/scenes/images -o out/demo

# The harness needs a runtime of the headers' major version, and pip can hold only one in a folder.
$(VENV)/lean10: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ \
		"tensorrt-lean-cu13-libs==10.16.*; platform_machine == 'x86_64'"

test: lint $(VENV)/lean10
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# With the optional group, the tests of boxforge.torch.
test-all: $(VENV)/.torch test

$(VENV)/.torch: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet "torch==2.13.0" onnxscript
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_CODE)
	$(BIN)/mypy boxforge build_engine.py examples benchmarks

format: $(INSTALLED)
	@$(BIN)/clang-format -i $(NATIVE_CODE)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

generate: $(INSTALLED)
	$(BIN)/python -m boxforge.ops.generate .

# The peers have an environment of their own, since torchvision dictates torch's version.
$(PEERS)/.installed: pyproject.toml $(NATIVE_SOURCES)
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --editable ".[bench]"
	touch $@

bench: $(PEERS)/.installed
	$(PEERS)/bin/python -m benchmarks.cpu

bench-gpu: $(PEERS)/.installed
	$(PEERS)/bin/python -m benchmarks.gpu

clean:
	rm -rf build out
