# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
NATIVE := setup.py pyproject.toml $(wildcard csrc/*.[ch] csrc/loaderpool/_native/*)

.PHONY: demo check test lint compat wheel bench soak clean

demo: .venv-demo/.demo
	.venv-demo/bin/python examples/digits.py

check: .venv/.lint,test lint
	.venv/bin/python -m pytest -n 4 -m "not slow" $(shell cat tests/without_torch.txt) $(ARGS)

test: .venv/.test,frameworks,demo,lint
	.venv/bin/python -m pytest $(ARGS)

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	PATH=".venv/bin:$$PATH" cython-lint csrc/loaderpool/_native/*.pyx csrc/loaderpool/_native/*.pxd
	.venv/bin/mypy

compat:
	PYTHON="$(PYTHON)" .ci/compat $(ARGS)

# The wheel is built from the sdist. auditwheel names it for the oldest glibc that it runs on.
wheel: .venv-wheel/.tools
	rm -rf build/dist
	.venv-wheel/bin/python -m build --outdir build/dist
	PATH="$$PWD/.venv-wheel/bin:$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

bench: .venv/.bench
	.venv/bin/python -m bench $(ARGS)

soak: .venv-demo/.demo
	.venv-demo/bin/python -m bench.soak $(ARGS)

clean:
	rm -rf .venv .venv-* build dist *.egg-info loaderpool/_native/*.so

.venv/pyvenv.cfg .venv-demo/pyvenv.cfg .venv-wheel/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

# A stamp named after extras: they are installed, and the extensions are up to date.
# Each extra gets its own too, since every install compiles the extensions again.
.venv/.%: .venv/pyvenv.cfg $(NATIVE)
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@ $(addprefix .venv/.,$(shell echo $* | tr , ' '))

.venv-demo/.%: .venv-demo/pyvenv.cfg $(NATIVE)
	.venv-demo/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv-wheel/.tools: .venv-wheel/pyvenv.cfg
	.venv-wheel/bin/python -m pip install --quiet build auditwheel patchelf
	touch $@
