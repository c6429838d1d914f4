# Saved by diffusion_kit: what was used of the cells or script.

import diffusion_kit as dk
import torch
from diffusion_kit import Family
from diffusion_kit.core.user_code.opening import assembled
from functools import partial


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x, t, condition):
        return self.layer(x)


build_model = partial(assembled, Family, Line)


class Doubled(dk.Prediction):
    def __init__(self, gain=2.0):
        self.gain = gain

    def velocity(self, network, x, t):
        return self.gain * network(x, t)
