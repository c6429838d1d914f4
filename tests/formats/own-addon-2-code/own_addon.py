"""The user's code behind the run in own-addon-2."""

import own_helper
from torch import nn

import diffusion_kit as dk


class Probe(dk.Addon):
    def __init__(self, squash, weight=0.5):
        super().__init__()
        self.squash = squash
        self.weight = weight

    def setup(self, model):
        self.head = nn.Conv2d(model.channels, 1, 1)

    def losses(self, model, step):
        features = self.squash(self.head(step.prediction))
        return {"probe": self.weight * own_helper.penalty(features)}
