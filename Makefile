PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, which would each compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

SITE_PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
# $(call layer,NEW,BASE) makes an environment that also sees the packages of another.
define layer
	$(PYTHON) -m venv --clear --without-pip $(1)
	echo "import site; site.addsitedir('$$($(2)/bin/python $(SITE_PACKAGES))')" > "$$($(1)/bin/python $(SITE_PACKAGES))/base.pth"
endef

.PHONY: demo test test-runs test-verl test-fast lint bubblewrap

demo: .venv/installed
	$(BIN)/grpo-plugins train abc_grpo

# Two at a time, the longest first. A suite that still waited for bubblewrap would lose its place.
test: lint bubblewrap
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/tests/support/startup \
		$(MAKE) --jobs 2 --keep-going --output-sync --assume-old bubblewrap \
		test-engines test-verl test-runs test-trl test-openrlhf

test-runs: .venv/installed bubblewrap
	$(BIN)/pytest tests/verl_host/runs

test-verl: .venv/installed bubblewrap
	$(BIN)/pytest --ignore tests/verl_host/runs

test-fast: .venv/installed bubblewrap
	$(BIN)/pytest -m "not slow"

include make/*.mk

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The code reward's sandbox. As root this installs it, and otherwise it says how.
bubblewrap:
	@command -v bwrap >/dev/null || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq bubblewrap; } \
		|| { echo "The tests need bubblewrap. Run: sudo apt-get install bubblewrap" >&2; exit 1; }

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
