project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: scroll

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
      - scaling.qmd
      - coming_from.qmd
      - reference.qmd
      - auto: api
      - auto: benchmarks
      - contributing.ipynb

metadata-files: [nbdev.yml]
