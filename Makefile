PYTHON ?= python3
# With no bytecode cache, each of the many processes would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE
# The tests fill the cores with processes, which idle threads of torch and NumPy would spin against.
test: export OMP_NUM_THREADS = 1
test-%: export OMP_NUM_THREADS = 1

.PHONY: demo test test-system test-triton test-newest test-lowest test-torchtitan test-vllm \
	test-sglang test-example lint

# The main job: a daemon tunes a model, and a second process runs the winners.
demo: .venv/.ready
	.venv/bin/gemmtune demo

test: .venv-test/.ready
	.venv-test/bin/pytest -n 2 --dist loadgroup -m 'not system' $(ARGS)

# The rest of the suite: real daemons under faults, crowds and fuzzing, Ray, and a whole validation.
test-system: .venv-test/.ready
	.venv-test/bin/pytest -n 2 --dist loadgroup -m system $(ARGS)

# The backend and the integrations again, on our own kernels and with new memory poisoned.
test-triton: .venv-test/.ready
	GEMMTUNE_KERNEL=triton .venv-test/bin/pytest -n 2 --dist loadgroup $(TRITON_TESTS) $(ARGS)

# What touches torch's internals, again on the newest torch that is supported. Its Triton compiles
# the kernels, with warnings as errors.
test-newest: .venv-newest/.ready
	.venv-newest/bin/pytest -n 2 --dist loadgroup $(NEWEST_TESTS) $(ARGS)

# A smoke test on the lowest version of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/.ready
	.venv-lowest/bin/pytest -n 2 --dist loadgroup $(LOWEST_TESTS) $(ARGS)
	GEMMTUNE_TEST_FULL=1 .venv-lowest/bin/pytest -n 2 tests/kernels/test_dsl_release.py

# torchtitan's real Trainer on two CPU ranks, with our experts and with its own.
test-torchtitan: .venv-titan/.ready
	.venv-titan/bin/pytest tests/titan $(ARGS)

# Each engine's real expert layer on a CPU, with our plugin in it.
test-vllm test-sglang: test-%: .venv-%/.ready
	.venv-$*/bin/pytest tests/serving/$* $(ARGS)

# The closed-loop example, which takes minutes with no GPU.
test-example: .venv-test/.ready
	GEMMTUNE_TEST_FULL=1 .venv-test/bin/pytest tests/compile/test_example.py $(ARGS)

lint: .venv-test/.ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports --no-cache

TESTING = -e '.[cute,dev,ray]'
LOWEST = --resolution lowest-direct -e '.[cute,postgres,ray]' \
	'pytest>=8.4' 'pytest-timeout>=2.4' 'pytest-xdist>=3.8'
ENGINE = --excludes .ci/engine-excludes.txt -e . pytest pytest-timeout
TRITON_TESTS = tests/compile/test_rewrite.py tests/compile/test_backend.py tests/compile/test_inductor_entry.py \
	tests/compile/test_sizes.py tests/compile/test_distributed.py tests/runtime/moe/test_transformers.py
NEWEST_TESTS = tests/runtime/test_like_torch.py tests/runtime/test_subclasses.py \
	tests/kernels/epilogue/test_trace.py tests/kernels/epilogue/test_side_effects.py \
	tests/compile tests/runtime/test_repeats.py tests/runtime/test_ops.py tests/runtime/test_autograd.py \
	tests/runtime/test_compiled.py tests/runtime/test_mxfp4.py tests/runtime/moe/test_traced.py tests/user/test_job.py \
	tests/runtime/test_replays.py tests/integrations/test_enable.py tests/kernels/test_compiling.py -k 'not cute'
LOWEST_TESTS = tests/cli/test_help.py tests/cli/test_commands.py tests/cli/test_plan.py \
	tests/cli/test_service.py tests/cli/test_processes.py::test_the_demo_runs_the_whole_loop_with_no_gpu \
	tests/daemon/test_lookup.py tests/db/test_store.py tests/search/test_nvml.py \
	tests/runtime/test_ops.py tests/kernels/test_contexts.py tests/daemon/fleet/test_ray.py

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

# torchtitan's requirements would hold back those of transformers in .venv-newest.
.venv-titan/.ready: pyproject.toml
	$(call environment,.venv-titan,-e . 'torch==2.16.*' torchtitan==0.3.0 pytest pytest-timeout)

# Its torch is .venv-test's, which uv links from its cache.
.venv-lowest/.ready: pyproject.toml
	$(call environment,.venv-lowest,$(LOWEST))

# The engines pin different versions of torch.
.venv-vllm/.ready: pyproject.toml .ci/engine-excludes.txt
	$(call environment,.venv-vllm,$(ENGINE) vllm==0.33.0)

# SGLang imports dill, which it gets only through datasets.
.venv-sglang/.ready: pyproject.toml .ci/engine-excludes.txt
	$(call environment,.venv-sglang,$(ENGINE) sglang==0.5.23 dill)
