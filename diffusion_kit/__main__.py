"""`python -m diffusion_kit`."""

from .cli import main

main(prog_name="diffusion-kit")
