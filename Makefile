# Each target installs what it needs into $(VENV). Most need only Python 3.11+ and make.
VENV ?= .venv
BIN := $(VENV)/bin
PYTHON := $(BIN)/python
DEMO := build/demo
SIN_FOR_NPU := --target ax620e --toolchain 3.3

# The newest Python for which every dependency has wheels.
NEWEST_PYTHON := 3.14
# What leans on the inner workings of Python and NumPy, and a use of each other dependency.
QUICK_TESTS := tests/frontends/python tests/released tests/runtime/test_kernel.py tests/runtime/recording \
	tests/runtime/test_pickling.py tests/runtime/cpu/test_native_entry.py tests/runtime/cuda \
	tests/npu/datasets tests/npu/test_pulsar2.py \
	tests/cli/test_app.py tests/cli/test_check.py tests/cli/test_legalize.py

.PHONY: demo test test-newest test-lowest lint bench gpu triton windows opinfo judges sweep coefficients
.PRECIOUS: $(VENV)/.with-%

$(PYTHON):
	python3 -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install --quiet --editable .
	@touch $@

$(VENV)/.with-%: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install --quiet --editable '.[$*]'
	@touch $@

demo: $(VENV)/.installed
	$(PYTHON) examples/sin_model.py $(DEMO)
	@printf '\n== A model that the compiler of an NPU fails to build\n'
	$(BIN)/tilewise check $(DEMO)/sin.onnx $(SIN_FOR_NPU); test $$? = 1
	@printf '\n== One command mends it, and writes all that the compiler needs\n'
	$(BIN)/tilewise deploy $(DEMO)/sin.onnx $(SIN_FOR_NPU) --calibration $(DEMO)/input_data.tar \
		-o $(DEMO)/deployed --report $(DEMO)/report.html
	$(BIN)/tilewise check --config $(DEMO)/deployed/stage0_npu/config.json --toolchain 3.3
	@printf '\n== The folder, run on this machine\n'
	$(BIN)/tilewise run $(DEMO)/deployed --input x=$(DEMO)/x.npy -o $(DEMO)/z.npz
	$(PYTHON) examples/sin_model.py $(DEMO) --compare $(DEMO)/z.npz
	@printf '\n== The same model, tiled for an Ascend core\n'
	$(BIN)/tilewise plan $(DEMO)/sin.onnx --target ascend-a2 --report $(DEMO)/plan.html
	@printf '\n== A fused kernel beside NumPy\n'
	$(PYTHON) examples/snake.py

test: $(VENV)/.with-test
	$(PYTHON) -m pytest --numprocesses auto --quiet

# This one also needs micromamba, which fetches that Python from conda-forge.
$(VENV)-newest/.installed: pyproject.toml Makefile
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge \
		python=$(NEWEST_PYTHON) pip
	$(@D)/bin/python -m pip install --quiet --only-binary :all: --editable '.[cuda,test]'
	@touch $@

$(VENV)-lowest/.installed: pyproject.toml
	python3 -m venv --clear $(@D)
	python3 -m tools.lower_bounds >$(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --only-binary :all: --editable '.[cuda,test]' \
		--constraint $(@D)/constraints.txt
	@touch $@

test-newest test-lowest: test-%: $(VENV)-%/.installed
	$(<D)/bin/python -m pytest --numprocesses auto --quiet $(QUICK_TESTS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.with-bench
	$(PYTHON) -m benchmarks.speed

# It runs from a bare checkout, in a Python that has PyTorch for CUDA already.
# PARTS="bits reductions arrays triton speed", or some of those, chooses what runs.
GPU_PYTHON ?= python3
gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -u -m tools.gpu $(PARTS)

# Triton goes beside the environment, so that PyTorch's own tests don't find it.
# TRITON=  takes every op.
TRITON ?= --sample
$(VENV)-triton/triton: | $(PYTHON)
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $(@D) triton==3.9.0

triton: $(VENV)/.installed $(VENV)-triton/triton
	$(PYTHON) -m pip install --quiet torch==2.13.0
	PYTHONPATH=$(VENV)-triton $(PYTHON) -m tools.triton_check interpreter $(TRITON)
	PYTHONPATH=$(VENV)-triton $(PYTHON) -m tools.triton_check compiler $(TRITON)

windows: $(VENV)/.installed
	PYTHON=$(PYTHON) tools/windows.sh

opinfo: $(VENV)/.with-test $(VENV)/.with-bench
	$(PYTHON) -m tools.opinfo

judges: $(VENV)/.with-judges
	tools/vendor_envs.sh
	$(PYTHON) -m tools.judges

sweep: $(VENV)/.installed
	$(PYTHON) -m tools.sweep

coefficients: $(VENV)/.installed
	$(PYTHON) -m tools.fit_coefficients
