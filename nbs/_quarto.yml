project:
  type: website

format:
  html:
    theme:
      light: [cosmo, theme.scss]
      dark: [cosmo, theme.scss, dark.scss]
    respect-user-color-scheme: true
    highlight-style: a11y
    toc: true
    css: styles.css
    code-overflow: wrap
    html-math-method: mathml  # which browsers draw themselves, so it needs no network
    grid: {body-width: 1000px, sidebar-width: 260px, margin-width: 200px}

website:
  navbar:
    background: primary
    search: true
    left:
      - {text: Guide, href: index.ipynb}
      - {text: API, href: api/index.qmd}
      - {text: Internals, href: api/internals.qmd}
  # A page has the first sidebar that lists it.
  sidebar:
    - id: guide
      style: floating
      collapse-level: 1
      contents:
        - {text: Home, href: index.ipynb}
        - quickstart.ipynb
        - concepts.qmd
        - gallery.qmd
        - section: Tutorials
          href: tutorials/index.qmd
          contents:
            - tutorials/from_scratch.ipynb
            - tutorials/finetune_lora.ipynb
            - tutorials/flowers.ipynb
            - tutorials/score.ipynb
            - tutorials/write_an_addon.ipynb
            - tutorials/own_loop.ipynb
            - tutorials/several_gpus.ipynb
            - tutorials/text_to_image.ipynb
            - tutorials/controlnet.ipynb
            - tutorials/editing.ipynb
            - tutorials/video.ipynb
            - tutorials/distill.ipynb
            - tutorials/critic.ipynb
            - tutorials/speedrun.ipynb
            - tutorials/add_a_family.ipynb
        - section: Cookbook
          href: cookbook/index.qmd
          contents:
            - cookbook/points.ipynb
            - cookbook/own_network.ipynb
            - cookbook/own_prediction.ipynb
            - cookbook/own_sampler.ipynb
            - cookbook/autoguidance.ipynb
            - cookbook/reward.ipynb
            - cookbook/dpo.ipynb
            - cookbook/diagnostics.ipynb
            - cookbook/check_your_trick.ipynb
        - section: Guides
          contents:
            - families.qmd
            - pipelines.qmd
            - references.qmd
            - inpainting_and_video.qmd
            - subjects.qmd
            - model_files.qmd
            - methods.qmd
            - one_card.qmd
            - gpu.qmd
            - scaling.qmd
            - coming_from.qmd
            - api/models/sharing/readme.ipynb
        - section: Public API
          href: api/index.qmd
          contents:
            - section: Training
              contents:
                - api/train/fit.ipynb
                - api/train/run.ipynb
                - api/evaluate/saved.ipynb
                - api/optim/groups.ipynb
                - api/optim/ema.ipynb
                - api/train/monitor/profile.ipynb
                - api/core/errors.ipynb
            - section: Data
              contents:
                - api/data/source.ipynb
                - api/data/chain.ipynb
                - api/data/sampler.ipynb
                - api/data/loader.ipynb
                - api/data/cache/cache.ipynb
            - section: Models and sampling
              contents:
                - api/models/load.ipynb
                - api/core/family.ipynb
                - api/models/sit.ipynb
                - api/models/sampling/prompts.ipynb
                - api/models/sampling/video.ipynb
            - section: Objectives
              contents:
                - api/objectives/denoise.ipynb
                - api/objectives/meanflow.ipynb
                - api/objectives/distill.ipynb
                - api/objectives/dmd2.ipynb
                - api/objectives/decode.ipynb
            - section: Add-ons
              contents:
                - api/addons/tread.ipynb
                - api/addons/sprint.ipynb
                - api/addons/repa.ipynb
                - api/addons/reg.ipynb
                - api/addons/sra.ipynb
                - api/addons/layersync.ipynb
                - api/addons/dispersive.ipynb
                - api/addons/contrastive.ipynb
                - api/addons/preservation.ipynb
            - section: Evaluation
              contents:
                - api/evaluate/validate.ipynb
                - api/evaluate/grid.ipynb
                - api/evaluate/watch.ipynb
                - api/evaluate/browse.ipynb
                - api/evaluate/held_out.ipynb
                - api/evaluate/quality.ipynb
                - api/evaluate/scoring/score.ipynb
                - api/evaluate/scoring/result.ipynb
                - api/evaluate/compare.ipynb
                - api/evaluate/comparison.ipynb
            - section: Writing your own
              contents:
                - api/core/parts.ipynb
                - api/core/types.ipynb
                - api/core/hooks.ipynb
                - api/core/noising.ipynb
                - api/core/encoders.ipynb
                - api/core/loss_weights.ipynb
                - api/train/trainer.ipynb
                - api/checking/trick.ipynb
        - reference.qmd
        - api/config.ipynb
        - api/cli.ipynb
        - troubleshooting.qmd
        - limits.qmd
        - section: Benchmarks
          href: benchmarks/index.qmd
          contents:
            - auto: "benchmarks/*.ipynb"
        - changelog.qmd
        - contributing.ipynb
    - id: internals
      style: floating
      collapse-level: 1
      contents:
        - api/internals.qmd
        - section: Core
          contents:
            - auto: "api/core/*.ipynb"
            - {section: Files and text, contents: "api/core/io/*"}
            - {section: "Users' code", contents: "api/core/user_code/*"}
            - {section: Memory, contents: "api/core/memory/*"}
        - section: Data
          contents:
            - auto: "api/data/*.ipynb"
            - {section: Readers, contents: "api/data/readers/*"}
            - {section: Shards, contents: "api/data/shards/*"}
            - {section: Media, contents: "api/data/media/*"}
            - {section: The cache, contents: "api/data/cache/*"}
        - section: Models
          contents:
            - auto: "api/models/*.ipynb"
            - {section: "The SiT's layers", contents: "api/models/layers/*"}
            - {section: Families, contents: "api/models/families/*"}
            - {section: Editing, contents: "api/models/editing/*"}
            - {section: Inpainting and image-to-video, contents: "api/models/conditioned/*"}
            - {section: The general adapter, contents: "api/models/general/*"}
            - {section: Encoders, contents: "api/models/encoders/*"}
            - {section: Adapters, contents: "api/models/adapters/*"}
            - {section: Reading stored models, contents: "api/models/reading/*"}
            - {section: Single files, contents: "api/models/files/*"}
            - {section: Sampling, contents: "api/models/sampling/*"}
            - {section: Opening checkpoints, contents: "api/models/checkpoints/*"}
            - {section: Model cards, contents: "api/models/sharing/*"}
        - {section: Optimisation, contents: "api/optim/*"}
        - {section: Objectives, contents: "api/objectives/*"}
        - {section: Add-ons, contents: "api/addons/*"}
        - {section: Parallel plans, contents: "api/parallel/*"}
        - section: Training
          contents:
            - auto: "api/train/*.ipynb"
            - {section: Checkpoints, contents: "api/train/checkpoint/*"}
            - {section: Monitoring, contents: "api/train/monitor/*"}
        - section: Evaluation
          contents:
            - auto: "api/evaluate/*.ipynb"
            - {section: Scoring, contents: "api/evaluate/scoring/*"}
            - {section: Comparing, contents: "api/evaluate/comparing/*"}
        - {section: Sizing a run, contents: "api/sizing/*"}
        - {section: Checking a trick, contents: "api/checking/*"}
        - {section: This site, contents: "api/docs/*"}
        - {section: Files and flags, contents: "api/*.ipynb"}

metadata-files: [nbdev.yml]
