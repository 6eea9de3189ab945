# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
NATIVE := setup.py pyproject.toml $(wildcard csrc/*.[ch] csrc/loaderpool/_native/* loaderpool/*/*.pxd)
NATIVE += csrc/compiled.txt $(shell cat csrc/compiled.txt)
CORE := $(shell cat tests/without_torch.txt)
FOR_TESTS := $(addprefix .venv/extra-,test frameworks demo) .venv/built
PYTEST := .venv/bin/python -m pytest
PARALLEL := $(PYTEST) --dist worksteal -m "not alone"
INSTALL := .venv/bin/uv pip install --quiet --python .venv --constraints tests/versions.txt
# Picks the cases of each sweep. A commit always gets the same ones, and the next commit others.
OFFSET := $(shell git log -1 --format=%ct 2>/dev/null || echo 0)

# Or each of the tests' hundreds of programs would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test test-all lint compat wheel bench soak clean

demo: .venv-demo/.demo
	.venv-demo/bin/python examples/digits.py

check: lint .venv/extra-test .venv/built
	$(PARALLEL) -n 4 --sample $(OFFSET) $(CORE) $(ARGS)

# The core has runs of its own, because a process that has imported torch takes several times as long to fork.
test: $(FOR_TESTS)
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PARALLEL) -n 4 --sample $(OFFSET) $(CORE)
	$(PYTEST) -m alone --sample $(OFFSET) $(CORE)
	$(PARALLEL) -n 3 --sample $(OFFSET) $(addprefix --ignore=,$(CORE))
endif

# Here the core's tests have torch imported too.
test-all: lint $(FOR_TESTS)
	.ci/packages
	$(PARALLEL) -n 3
	$(PYTEST) -m alone
	.ci/variants
	.venv/bin/python -m bench.soak

lint: .venv/extra-lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	PATH=".venv/bin:$$PATH" cython-lint csrc/loaderpool/_native/*.pyx csrc/loaderpool/_native/*.pxd loaderpool/*/*.pxd
	.venv/bin/mypy

compat:
	PYTHON="$(PYTHON)" .ci/compat $(ARGS)

# The wheel is built from the sdist. auditwheel names it for the oldest glibc that it runs on.
wheel: .venv-wheel/.tools
	rm -rf build/dist
	.venv-wheel/bin/python -m build --outdir build/dist
	PATH="$$PWD/.venv-wheel/bin:$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

bench: .venv/extra-bench .venv/built
	.venv/bin/python -m bench $(ARGS)

soak: .venv-demo/.demo
	.venv-demo/bin/python -m bench.soak $(ARGS)

clean:
	rm -rf .venv .venv-* build dist *.egg-info loaderpool/*/*.so

.venv/pyvenv.cfg .venv-demo/pyvenv.cfg .venv-wheel/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

# uv links packages from its cache in seconds, where pip unpacks and compiles these gigabytes for minutes.
.venv/bin/uv: | .venv/pyvenv.cfg
	.venv/bin/python -m pip install --quiet uv

.venv/extra-%: pyproject.toml tests/versions.txt | .venv/bin/uv
	$(INSTALL) --requirements pyproject.toml --extra $*
	touch $@

.venv/built: $(NATIVE) | .venv/bin/uv
	$(INSTALL) --reinstall-package loaderpool --editable .
	touch $@

.venv-demo/.%: .venv-demo/pyvenv.cfg $(NATIVE)
	.venv-demo/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv-wheel/.tools: .venv-wheel/pyvenv.cfg
	.venv-wheel/bin/python -m pip install --quiet build auditwheel patchelf
	touch $@
