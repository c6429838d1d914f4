PYTHON ?= python3
BIN := .venv/bin
# Tiny models gain little from a second thread, so two tests run at once instead.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup
PAGES ?= $(basename $(notdir $(wildcard nbs/benchmarks/*.ipynb)))

# Quarto's own copy, if it is on PATH; or else conda-forge's, through micromamba.
QUARTO := $(if $(shell command -v quarto),,.venv/quarto)
WITH_QUARTO := $(if $(QUARTO),micromamba run -p "$(CURDIR)/$(QUARTO)")
# nbdev would keep a page whose notebook is unchanged, though its entries read other modules too.
BUILD_SITE := rm -rf _proc && $(WITH_QUARTO) $(BIN)/nbdev-docs

# gpu-check builds nothing: it takes .venv if that is there, and otherwise the machine's own Python.
GPU_PYTHON := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/ready)),$(BIN)/python,$(PYTHON))
SAMPLED := parts|needs|tensors|proof|inpainting|mapped|text|digest|source|layouts|pictures|cache|load|convs|flux|vae|lora|sample|groups|denoise|tread|strategy|trainer|fit|resume|plot|compare|config|reopen|judge|verdicts|trick|entries|readme
OUT ?= runs/gpu-check
WHEELS ?= wheels

.PHONY: demo lab test test-all sweep survey floors bench gpu-check gpu-wheels export readme docs docs-sample

demo: .venv/ready  ## Train a small model on the embedded data
	$(BIN)/diffusion-kit demo

lab: .venv/ready | $(BIN)/jupyter-lab  ## Open the tutorials in JupyterLab; FLAGS go to its server
	$(BIN)/jupyter-lab --notebook-dir=nbs --LabApp.default_url=/lab/tree/tutorials/from_scratch.ipynb $(FLAGS)

test: .venv/ready  ## Lint, types, every API notebook and the quick tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy diffusion_kit gpu_check
	$(PYTEST) -m "not slow and not sweep"

test-all: test .venv/extras  ## The same, then the slow suites; these download five models
	$(PYTEST) -m "slow and not sweep"
	PYTHONPATH="$(CURDIR)/.venv/torchao" $(BIN)/pytest tests/test_notebooks.py tests/test_block_swap.py \
		tests/test_model_files.py tests/test_estimate.py -k quantize -m "not sweep"

sweep: .venv/ready  ## The exhaustive cases that CI leaves out, and each benchmark at reduced length
	$(PYTEST) -m sweep

survey: .venv/ready  ## Every pipeline with no adapter of its own, against the tables of nbs/pipelines.qmd
	$(BIN)/pip install --quiet --upgrade --target .venv/ftfy ftfy
	PYTHONPATH="$(CURDIR)/.venv/ftfy" $(BIN)/pytest tests/test_general.py

floors:  ## The families, stored formats and readers, on the oldest release series that settings.ini allows
	$(PYTHON) -m venv --clear .venv/floors
	sed -nE '/^requirements/,/^jxl/s/ +(.*)>=([0-9]+(\.[0-9]+)?).*/\1==\2.*/p' settings.ini > .venv/floors/oldest.txt
	.venv/floors/bin/pip install --quiet --only-binary :all: -c .venv/floors/oldest.txt torch
	.venv/floors/bin/pip install --quiet --only-binary :all: -c .venv/floors/oldest.txt -e ".[jxl]" \
		$$(grep -E "^(execnb|fastcore|nbdev|pytest)==" constraints.txt)
	OMP_NUM_THREADS=1 .venv/floors/bin/pytest -m "not slow and not sweep" \
		$(patsubst %,tests/test_%.py,released families formats notebooks) -k "not ipynb or api/core or api/data or lora or stock"

gpu-check:  ## Prove the toolkit on a GPU, and write a report to OUT; nbs/gpu.qmd has the other settings
	@$(GPU_PYTHON) -m gpu_check --out "$(OUT)" --wheels "$(WHEELS)" $(if $(STAGES),--stages $(STAGES)) \
		$(if $(DATA),--data "$(DATA)") $(if $(ENCODER),--encoder "$(ENCODER)") \
		$(if $(MINUTES),--minutes $(MINUTES)) $(if $(filter-out 0,$(REHEARSE)),--rehearse)

gpu-wheels:  ## Download what gpu-check needs on a machine with no network
	$(GPU_PYTHON) -m gpu_check.packages "$(WHEELS)" $(if $(FOR_PYTHON),--python $(FOR_PYTHON))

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

docs: .venv/ready $(QUARTO)  ## Build the site in _docs, and check its links, entries and search
	$(BUILD_SITE)
	cp nbs/benchmarks/*.py _docs/benchmarks
	$(BIN)/python tests/check_site.py _docs

docs-sample: .venv/ready $(QUARTO)  ## The same, with only a page or two from each folder of the API
	$(BUILD_SITE) --path-re '^(?!.*api/.*ipynb)|/($(SAMPLED))\.ipynb$$'
	cp nbs/benchmarks/*.py _docs/benchmarks
	$(BIN)/python tests/check_site.py _docs --sample

readme: .venv/ready $(QUARTO)  ## Write README.md from nbs/index.ipynb
	$(WITH_QUARTO) $(BIN)/nbdev-readme
	sed -E -i.bak -e 's,\(changelog\.qmd\),(CHANGELOG.md),' \
		-e 's,\]\(([a-z0-9_/]+\.(ipynb|qmd|png)(#[a-z-]+)?)\),](nbs/\1),g' README.md && rm README.md.bak  # links from the top level

# torch goes first, so that no other package picks its build.
.venv/ready: settings.ini constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,jxl,optimizers,trackers]"
	touch $@

$(BIN)/jupyter-lab: | .venv/ready
	$(BIN)/pip install --quiet -c constraints.txt jupyterlab

# torchao is kept off the path, because with it there, every import of diffusers prints warnings.
.venv/extras: .venv/ready
	$(BIN)/pip install --quiet -c constraints.txt -e ".[browser]"
	$(BIN)/pip install --quiet --upgrade --no-deps -c constraints.txt --target .venv/torchao torchao
	touch $@

.venv/quarto: | .venv/ready
	@command -v micromamba >/dev/null || { echo "Install Quarto (quarto.org) and put it on PATH."; exit 1; }
	micromamba create --yes --quiet -p "$(CURDIR)/$@" -c conda-forge quarto
