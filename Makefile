# ARGS goes to `whicharm serve` or pytest, or names benchmarks, as in: make run ARGS="--port 9000"
ARGS ?=
BIN := .venv/bin
# Without npm, the tests that need these skip.
HAS_NPM := $(shell command -v npm)
NODE_PACKAGES := $(if $(HAS_NPM),tests/e2e/node/node_modules/.package-lock.json client-js/whicharm.tgz)

.PHONY: run demo test lint bench types redis

run: .venv/.installed redis
	@exec $(BIN)/whicharm serve $(ARGS)

demo: .venv/.installed redis
	@exec deploy/demo.sh $(BIN)/whicharm $(ARGS)

# Four workers fill two cores, since tests of real servers spend much of their time waiting.
# Without bytecode files, each of the hundreds of processes that they start would compile the package again.
test: .venv/.installed-dev redis $(NODE_PACKAGES)
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist worksteal $(ARGS)

bench: .venv/.installed-dev redis $(NODE_PACKAGES)
	@deploy/setup.sh wrk
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.speed $(ARGS)

lint: .venv/.installed-dev $(if $(HAS_NPM),client-js/node_modules/.package-lock.json)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache
	$(if $(HAS_NPM),cd client-js && npm run --silent lint)

# Writes the TypeScript client's types again, from the OpenAPI document.
types: .venv/.installed client-js/node_modules/.package-lock.json
	$(BIN)/python -c 'import json; from whicharm.web.openapi.document import document; print(json.dumps(document()))' \
		| node client-js/scripts/types.js > client-js/src/schema.ts

redis:
	@deploy/setup.sh redis

%/node_modules/.package-lock.json: %/package-lock.json
	cd $* && npm ci --no-audit --no-fund

client-js/whicharm.tgz: client-js/node_modules/.package-lock.json client-js/package.json $(wildcard client-js/src/*)
	cd client-js && rm -rf dist && mv "$$(npm pack --silent)" whicharm.tgz

$(BIN)/pip:
	@deploy/setup.sh venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/.installed
