PYTHON ?= python3
BIN := .venv/bin
# Tiny models gain little from a second thread, so two test files run at once instead.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
PAGES ?= $(basename $(notdir $(wildcard nbs/benchmarks/*.ipynb)))

# Quarto's own copy, if it is on PATH; or else conda-forge's, through micromamba.
QUARTO := $(if $(shell command -v quarto),,.venv/quarto)
WITH_QUARTO := $(if $(QUARTO),micromamba run -p "$(CURDIR)/$(QUARTO)")

.PHONY: demo test test-all bench export readme docs

demo: .venv/ready  ## Train a small model on the embedded data
	$(BIN)/diffusion-kit demo

test: .venv/ready  ## Lint, types, every API notebook and the quick tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy diffusion_kit
	$(PYTEST) -m "not slow"

test-all: test .venv/extras  ## The same, then the slow suites; these download four models
	$(PYTEST) -m slow
	PYTHONPATH="$(CURDIR)/.venv/torchao" $(BIN)/pytest -k quantize

bench: .venv/ready  ## Run the benchmarks, one at a time, and store their outputs; PAGES=loop runs one
	for page in $(PAGES); do \
		$(BIN)/jupyter execute --inplace --timeout=-1 nbs/benchmarks/$$page.ipynb || exit 1; \
	done
	$(BIN)/nbdev-clean --fname nbs/benchmarks

export: .venv/ready  ## Tidy the notebooks and write the package and the config reference
	$(BIN)/ruff format --quiet .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python -X utf8 -c "from diffusion_kit.reference import reference_page as page; print(page())" > nbs/reference.qmd

docs: .venv/ready $(QUARTO)  ## Build the site in _docs, and check its links
	$(WITH_QUARTO) $(BIN)/nbdev-docs
	$(BIN)/python tests/check_site.py _docs

readme: .venv/ready $(QUARTO)  ## Write README.md from nbs/index.ipynb
	$(WITH_QUARTO) $(BIN)/nbdev-readme
	sed -E -i.bak 's,\]\(([a-z_/]+\.(ipynb|qmd|png))\),](nbs/\1),g' README.md && rm README.md.bak  # links from the top level

# torch goes first, so that no other package picks its build.
.venv/ready: settings.ini constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,jxl,optimizers,trackers]"
	touch $@

# torchao is kept off the path, because with it there, every import of diffusers prints warnings.
.venv/extras: .venv/ready
	$(BIN)/pip install --quiet -c constraints.txt -e ".[browser]"
	$(BIN)/pip install --quiet --upgrade --no-deps -c constraints.txt --target .venv/torchao torchao
	touch $@

.venv/quarto: | .venv/ready
	@command -v micromamba >/dev/null || { echo "Install Quarto (quarto.org) and put it on PATH."; exit 1; }
	micromamba create --yes --quiet -p "$(CURDIR)/$@" -c conda-forge quarto
