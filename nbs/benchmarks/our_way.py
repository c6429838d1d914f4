"The two jobs of `rivals.ipynb`, and the second again with routing, through diffusion_kit."

from typing import Any

from stopwatch import BATCH_SIZE, DDPM, JOB, ROOT, SIDE, STEPS, lap

import diffusion_kit as dk


class Laps(dk.Callback):
    def after_step(self, run: Any) -> None:
        lap(run.model.denoiser)


shared: Any = {
    "steps": STEPS,
    "batch_size": BATCH_SIZE,
    "clip_norm": 1.0,
    "callbacks": [Laps()],
    "out": ROOT / "run",
}
if JOB == "ddpm":
    dk.fit(dk.load(DDPM), dk.source(ROOT / "small"), ema=0.999, **shared)
else:
    model = dk.load(ROOT / "flux", lora={"rank": 16}, max_length=64)
    addons = [dk.Tread(0.5, start=1, end=9)] if JOB == "routed" else []
    dk.fit(
        model,
        dk.source(ROOT / "photos", resolution=(SIDE, SIDE)),
        cache=ROOT / "cache",
        addons=addons,
        **shared,
    )
