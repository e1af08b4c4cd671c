# ARGS goes to `whicharm serve` or pytest, or names benchmarks, as in: make run ARGS="--port 9000"
ARGS ?=
BIN := .venv/bin

.PHONY: run demo test lint bench redis

run: .venv/.installed redis
	@exec $(BIN)/whicharm serve $(ARGS)

demo: .venv/.installed redis
	@exec deploy/demo.sh $(BIN)/whicharm $(ARGS)

test: .venv/.installed-dev redis
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 $(ARGS)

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

$(BIN)/pip:
	@deploy/setup.sh venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/.installed
