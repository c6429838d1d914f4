"""`make gpu-check`: prove the toolkit on a GPU. `nbs/gpu.qmd` is its manual."""
