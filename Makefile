PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all export readme

demo: .venv/ready  ## Train a small model on the embedded data
	$(BIN)/diffusion-kit demo

test: .venv/ready  ## Lint, types, every API notebook and the quick tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy diffusion_kit
	$(BIN)/pytest -m "not slow"

test-all: test .venv/torchao  ## The same, then the slow suites; these download four models
	$(BIN)/pytest -m slow
	PYTHONPATH="$(CURDIR)/.venv/torchao" $(BIN)/pytest -k quantize

export: .venv/ready  ## Tidy the notebooks and write the package and the config reference
	$(BIN)/ruff format --quiet .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python -X utf8 -c "from diffusion_kit.reference import reference_page as page; print(page())" > nbs/reference.qmd

readme: .venv/ready  ## Write README.md from nbs/index.ipynb
	@command -v quarto >/dev/null || { echo "Install Quarto (quarto.org) and put it on PATH."; exit 1; }
	$(BIN)/nbdev-readme
	sed -E -i.bak 's,\]\(([a-z_/]+\.(ipynb|qmd|png))\),](nbs/\1),g' README.md && rm README.md.bak  # links from the top level

# torch goes first, so that no other package picks its build.
.venv/ready: settings.ini constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,jxl,optimizers,trackers]"
	touch $@

# Kept off the path, because with it there, every import of diffusers prints warnings.
.venv/torchao: .venv/ready
	$(BIN)/pip install --quiet --upgrade --no-deps -c constraints.txt --target $@ torchao
	touch $@
