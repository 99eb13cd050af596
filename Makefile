PYTHON ?= python3
SEEDS ?= 300
# Tests wait more than they compute, so there are more workers than a small machine has cores.
WORKERS ?= 4

BIN := $(CURDIR)/.venv/bin

.PHONY: demo test test-slow lint simulate faults bench bytecode
.NOTPARALLEL:
.SECONDARY:

demo: .venv/has-core bytecode
	@set -e; scratch=$$(mktemp -d); cd "$$scratch"; \
	export PATH="$(BIN):$$PATH" MATRIX_DIR="$$scratch/.matrix"; \
	trap 'matrix down >/dev/null 2>&1 || true; rm -rf "$$scratch"' EXIT; \
	trap 'exit 130' HUP INT TERM; \
	show() { printf '\n$$ %s\n' "$$1"; eval "$$1"; }; \
	show 'matrix up --local-nodes 4 --cores 2'; \
	show 'matrix nodes'; \
	show "matrix run 'seq {}00000 > {}.csv' ::: 1 2 3 4 5 6 7 8"; \
	show 'matrix run gzip -9 ::: *.csv'; \
	show "matrix run --keep-order 'echo {} has \$$(zcat {} | wc -l) lines, says \$$MATRIX_NODE' ::: *.gz"; \
	show 'matrix submit --name sweep --array 1-5000 true'; \
	show 'matrix wait sweep'; \
	show 'matrix status'; \
	show 'matrix down'

test: .venv/has-test bytecode
	"$(BIN)/pytest" --numprocesses $(WORKERS) --dist loadfile -m "not slow"

test-slow: .venv/has-test bytecode
	"$(BIN)/pytest" --numprocesses $(WORKERS) -m slow

lint: .venv/has-lint
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

simulate: .venv/has-core
	"$(BIN)/python" -m matrix.simulation.fabric --seeds $(SEEDS)
	"$(BIN)/python" -m matrix.simulation.fabric --allocations --seeds $$(($(SEEDS) / 5))

faults: .venv/has-test bytecode
	FULL_FAULTS=1 "$(BIN)/pytest" tests/faults

bench: .venv/has-bench bytecode
	"$(BIN)/python" -m bench

# Under PYTHONDONTWRITEBYTECODE, every command and daemon would compile the source anew.
bytecode: .venv/created
	@"$(BIN)/python" -m compileall -q matrix novht zht

.venv/created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("MATRIX needs Python 3.11 or later: run make PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv --clear .venv
	@touch $@

# has-core is the project alone; has-NAME adds the extra of that name.
.venv/has-%: target = .$(if $(filter-out core,$*),[$*])
.venv/has-%: pyproject.toml .venv/created
	@echo "pip install --editable '$(target)'"
	@"$(BIN)/python" -m pip install --editable '$(target)' >.venv/pip.log 2>&1 || \
		{ cat .venv/pip.log >&2; exit 1; }
	@touch $@
