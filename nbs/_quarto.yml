project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    css: styles.css
    code-overflow: wrap
    grid: {body-width: 1000px, sidebar-width: 260px, margin-width: 200px}

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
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
      - families.qmd
      - methods.qmd
      - gpu.qmd
      - scaling.qmd
      - coming_from.qmd
      - reference.qmd
      - section: API
        contents:
          - section: Core
            contents:
              - auto: "api/core/*.ipynb"
              - {section: Files and text, contents: "api/core/io/*"}
              - {section: "Users' code", contents: "api/core/user_code/*"}
          - section: Data
            contents:
              - auto: "api/data/*.ipynb"
              - {section: Readers, contents: "api/data/readers/*"}
              - {section: Media, contents: "api/data/media/*"}
              - {section: The cache, contents: "api/data/cache/*"}
          - section: Models
            contents:
              - auto: "api/models/*.ipynb"
              - {section: "The SiT's layers", contents: "api/models/layers/*"}
              - {section: Families, contents: "api/models/families/*"}
              - {section: Encoders, contents: "api/models/encoders/*"}
              - {section: Adapters, contents: "api/models/adapters/*"}
              - {section: Sampling, contents: "api/models/sampling/*"}
              - {section: Opening checkpoints, contents: "api/models/checkpoints/*"}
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
          - {section: Checking a trick, contents: "api/checking/*"}
          - {section: Files and flags, contents: "api/*.ipynb"}
      - auto: benchmarks
      - contributing.ipynb

metadata-files: [nbdev.yml]
