PYTHON ?= python3
# With no bytecode cache, each of the many processes would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest lint

# The main job: a daemon tunes a model, and a second process runs the winners.
demo: .venv/.ready
	.venv/bin/gemmtune demo

test: .venv-test/.ready
	.venv-test/bin/pytest -n 2 --dist loadgroup $(ARGS)

# What touches torch's internals, again on the newest torch that is supported.
test-newest: .venv-newest/.ready
	.venv-newest/bin/pytest -n 2 --dist loadgroup $(NEWEST_TESTS) $(ARGS)

lint: .venv-test/.ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

TESTING = -e '.[cute,dev,ray]'
NEWEST_TESTS = tests/compile tests/runtime/test_repeats.py tests/runtime/test_ops.py tests/runtime/test_autograd.py \
	tests/runtime/test_compiled.py tests/runtime/moe/test_traced.py tests/user/test_job.py \
	tests/kernels/test_compiling.py -k 'not cute'

# $(call environment,FOLDER,REQUIREMENTS). uv installs torch several times faster than pip.
define environment
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(1)/bin/uv pip install --quiet --python $(1)/bin/python $(2)
	touch $(1)/.ready
endef

.venv/.ready: pyproject.toml
	$(call environment,.venv,-e '.[cute]')

.venv-test/.ready: pyproject.toml
	$(call environment,.venv-test,$(TESTING) 'torch==2.11.*')

.venv-newest/.ready: pyproject.toml
	$(call environment,.venv-newest,$(TESTING) 'torch==2.16.*')
