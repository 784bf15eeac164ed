PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTO_BIN := $(VENV)/protos/bin
PROTOS := $(shell find protos -name '*.proto')
GPU_TESTS := $(shell grep -rl --include='test_*.py' mark.gpu tests)
MODEL := HuggingFaceTB/SmolVLM-256M-Instruct

.PHONY: demo test lint bench gpu-check soak chaos protos check-protos pins

demo: $(VENV)/installed
	$(BIN)/tilewire run $(MODEL) "What is in this picture?" --image \
		"$$($(BIN)/python -c 'import skimage.data; print(skimage.data.data_dir)')/rocket.jpg"

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks.compare $(ARGS)

# With the Python at hand and nothing installed, as on a GPU image without a network.
gpu-check: export PYTHONPATH := $(CURDIR):$(subst $() ,:,$(abspath gateway encoder_svc decoder_svc kernels))
gpu-check: export PYTHONUNBUFFERED := 1
gpu-check:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	$(PYTHON) -m pytest -m gpu $(GPU_TESTS); tests=$$?; $(PYTHON) -m benchmarks.gpu && exit $$tests

soak: $(VENV)/installed
	$(BIN)/python -m tests.soak

chaos: $(VENV)/installed
	$(BIN)/python -m tests.chaos

define generate_stubs
PATH="$(abspath $(BIN)):$$PATH" $(PROTO_BIN)/python -m grpc_tools.protoc -Iprotos --python_out=$(1) \
	--grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)
endef

protos: $(VENV)/installed $(PROTO_BIN)/buf
	$(call generate_stubs,.)

check-protos: $(VENV)/installed $(PROTO_BIN)/buf
	$(PROTO_BIN)/buf lint protos
	$(PROTO_BIN)/buf format --diff --exit-code protos
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate_stubs,build/stubs)
	for package in v1 internal; do \
		diff -r -x '__*' build/stubs/tilewire/$$package tilewire/$$package \
		|| { echo "The stubs are stale: run make protos"; exit 1; }; done
	$(PROTO_BIN)/python -W error -c "$(foreach stub,$(PROTOS:protos/%.proto=%_pb2_grpc),import $(subst /,.,$(stub));)"

pins: $(VENV)/installed
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia-|cuda-|triton)' | sed 's/+cpu//' > constraints.txt

$(VENV)/installed: pyproject.toml setup.py constraints.txt $(wildcard kernels/*/native/*.h kernels/*/native/*.cpp)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --group dev --editable .
	touch $@

$(PROTO_BIN)/buf: protos/requirements.txt
	$(PYTHON) -m venv $(VENV)/protos
	$(PROTO_BIN)/pip install --quiet --requirement $<
	touch $@
