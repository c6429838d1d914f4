"""What the pages on time to quality print: the scores, the speed-ups and the samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas
import race
from timing import machine, spread

import diffusion_kit as dk

METRICS = ["frechet_distance", "kid", "recall", "coverage"]


class Results:
    """The baseline, and the recipe at each of the `lengths`, trained and scored on one task."""

    def __init__(self, task: str, lengths: Sequence[int], seeds: Sequence[int]) -> None:
        self.task = task
        self.seeds = seeds[:1] if race.QUICK else seeds
        # The recipe's rate decays to zero, so each of its lengths is a run of its own.
        self.ours = {f"nano, {steps}": race.RECIPE | {"steps": steps} for steps in sorted(lengths)}
        self.sides: Mapping[str, race.Settings] = {"baseline": race.BASELINE, **self.ours}

        test = race.split(task, "test")
        self.scores = {}
        for side, settings in self.sides.items():
            weights = {"ema": race.BASELINE_EMA} if side == "baseline" else {}
            for seed in self.seeds:
                run = race.trained(task, settings, seed)
                for judge in race.JUDGES:
                    self.scores[judge, side, seed] = race.scored(run, test, judge, **weights)

    def table(self) -> Any:
        """The means over seeds, and with several seeds each one's distance and recall."""
        rows = {
            key: {name: getattr(score, name) for name in METRICS}
            for key, score in self.scores.items()
        }
        for (judge, *_), score in self.scores.items():
            if score.floor:
                rows[judge, "real pictures", self.seeds[0]] = score.floor
        runs = pandas.DataFrame(rows).T[METRICS].rename_axis(["judge", "side", "seed"])
        by_side = runs.groupby(["judge", "side"])
        table = by_side.mean()
        if len(self.seeds) > 1:
            distances, recalls = by_side["frechet_distance"], by_side["recall"]
            table["distance by seed"] = distances.agg(lambda each: each.round().tolist())
            table["recall by seed"] = recalls.agg(lambda each: each.round(3).tolist())
        return table

    def print_speedups(self, rounds: int = 5) -> None:
        """Time both sides, and name the shortest run that is no worse than the baseline."""
        both = {"baseline": race.BASELINE, "nano": race.RECIPE}
        updates = race.update_seconds(self.task, both, rounds, seconds=1.5)
        print(machine())
        seconds = {}
        for side, settings in self.sides.items():
            seconds[side] = updates[side.partition(",")[0]] * settings["steps"]
            size = dk.load(
                race.trained(self.task, settings, self.seeds[0])
            ).denoiser.num_parameters()
            print(f"{side}: {size:,} weights, {seconds[side].median():.0f} s")

        def first(is_match: Any) -> str:
            if not is_match.any():
                return "no run"
            side = is_match.idxmax()
            return f"{side!r}, {spread(seconds['baseline'] / seconds[side], digits=1)} sooner"

        table = self.table()
        for judge in race.JUDGES:
            target, ours = table.loc[judge, "baseline"], table.loc[judge].loc[list(self.ours)]
            is_as_near = ours["frechet_distance"] <= target["frechet_distance"]
            is_as_varied = ours["recall"] >= target["recall"]
            print(f"By {judge}, as near: {first(is_as_near)}.", end=" ")
            print(f"With as much recall too: {first(is_as_near & is_as_varied)}.")

    def samples(self) -> Any:
        """The first samples of each side's first seed, from the same noise and classes."""
        sheets = []
        for side in self.sides:
            pictures = list(self.scores["DINOv2", side, self.seeds[0]].pictures)[:48]
            sheets.append(dk.grid([each / 127.5 - 1 for each in pictures], columns=16))
        return dk.grid(sheets, columns=1, row_labels=list(self.sides))
