# ARGS goes to `whicharm serve` or pytest, or names benchmarks, as in: make run ARGS="--port 9000"
ARGS ?=
BIN := .venv/bin
# Without npm, the tests that need these skip.
NODE_PACKAGES := $(if $(shell command -v npm),tests/e2e/node/node_modules/.package-lock.json)

.PHONY: run demo test lint bench redis

run: .venv/.installed redis
	@exec $(BIN)/whicharm serve $(ARGS)

demo: .venv/.installed redis
	@exec deploy/demo.sh $(BIN)/whicharm $(ARGS)

# Four workers fill two cores, since tests of real servers spend much of their time waiting.
# Without bytecode files, each of the hundreds of processes that they start would compile the package again.
test: .venv/.installed-dev redis $(NODE_PACKAGES)
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist worksteal $(ARGS)

bench: .venv/.installed-dev redis
	@deploy/setup.sh wrk
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.speed $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache

redis:
	@deploy/setup.sh redis

tests/e2e/node/node_modules/.package-lock.json: tests/e2e/node/package-lock.json
	cd tests/e2e/node && npm ci --no-audit --no-fund

$(BIN)/pip:
	@deploy/setup.sh venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/.installed
