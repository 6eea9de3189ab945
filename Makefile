# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
NATIVE := setup.py pyproject.toml $(wildcard csrc/*.[ch] csrc/loaderpool/_native/*)

.PHONY: demo test lint bench soak clean

demo: .venv-demo/.demo
	.venv-demo/bin/python examples/digits.py

test: .venv/.test,frameworks,demo
	.venv/bin/python -m pytest $(ARGS)

lint: .venv/.lint,torch
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	PATH=".venv/bin:$$PATH" cython-lint csrc/loaderpool/_native/*.pyx csrc/loaderpool/_native/*.pxd
	.venv/bin/mypy

bench: .venv/.bench
	.venv/bin/python -m bench $(ARGS)

soak: .venv-demo/.demo
	.venv-demo/bin/python -m bench.soak $(ARGS)

clean:
	rm -rf .venv .venv-* build *.egg-info loaderpool/_native/*.so

.venv/pyvenv.cfg .venv-demo/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

# A stamp named after extras: they are installed, and the extensions are up to date.
.venv/.%: .venv/pyvenv.cfg $(NATIVE)
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv-demo/.%: .venv-demo/pyvenv.cfg $(NATIVE)
	.venv-demo/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
