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
          - tutorials/write_an_addon.ipynb
          - tutorials/own_loop.ipynb
          - tutorials/several_gpus.ipynb
          - tutorials/text_to_image.ipynb
          - tutorials/controlnet.ipynb
          - tutorials/video.ipynb
          - tutorials/distill.ipynb
          - tutorials/speedrun.ipynb
          - tutorials/add_a_family.ipynb
      - families.qmd
      - methods.qmd
      - gpu.qmd
      - scaling.qmd
      - coming_from.qmd
      - reference.qmd
      - section: API
        contents:
          - {section: Core, contents: "api/core/*"}
          - {section: Data, contents: "api/data/*"}
          - {section: Models, contents: "api/models/*"}
          - {section: Optimisation, contents: "api/optim/*"}
          - {section: Objectives, contents: "api/objectives/*"}
          - {section: Add-ons, contents: "api/addons/*"}
          - {section: Training, contents: "api/train/*"}
          - {section: Evaluation, contents: "api/evaluate/*"}
          - {section: Files and flags, contents: "api/*.ipynb"}
      - auto: benchmarks
      - contributing.ipynb

metadata-files: [nbdev.yml]
