"""Extra columns and raw data, from each reader to the step."""

import csv
import io
import json
import tarfile
from itertools import islice

import datasets
import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import diffusion_kit as dk
from diffusion_kit.testing import tiny_sit, tiny_vae

EXTRAS = ["reward", "box", "judge"]


def rows_of(count=6):
    """Each extra can be worked out from the picture, so a mix-up of rows shows."""
    return [
        {
            "image": Image.new("L", (8, 8 + 4 * (i % 2)), 10 * i),
            "reward": i / 2 if i % 2 else i // 2,
            "box": [i, i + 1],
            "judge": f"judge {i}",
        }
        for i in range(count)
    ]


def assert_matched(batch):
    numbers = ((batch.pixels[:, 0, 0, 0] + 1) * 12.75).round().long()
    assert batch.extras["reward"].dtype == torch.float32
    assert batch.extras["box"].dtype == torch.int64
    assert torch.equal(batch.extras["reward"], numbers / 2)
    assert torch.equal(batch.extras["box"], torch.stack([numbers, numbers + 1], 1))
    assert batch.extras["judge"] == [f"judge {i}" for i in numbers.tolist()]


def listed(rows, folder):
    folder.mkdir(exist_ok=True)
    for i, row in enumerate(rows):
        row["image"].save(folder / f"{i}.png")
    return [row | {"image": f"{i}.png"} for i, row in enumerate(rows)]


def as_csv(rows, folder):
    records = listed(rows, folder)
    with open(folder / "metadata.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)
    return folder


def as_jsonl(rows, folder):
    (folder / "list.jsonl").write_text("\n".join(map(json.dumps, listed(rows, folder))))
    return folder / "list.jsonl"


def as_table(rows, folder):
    return datasets.Dataset.from_list(rows)


def as_parquet(rows, folder):
    as_table(rows, folder).to_parquet(folder / "data.parquet")
    return folder / "data.parquet"


def as_transformed(rows, folder):
    return as_table(rows, folder).with_transform(lambda batch: {"image": batch["image"]})


def as_shard(rows, folder):
    with tarfile.open(folder / "0.tar", "w") as archive:
        for i, row in enumerate(rows):
            picture, box = io.BytesIO(), io.BytesIO()
            row["image"].save(picture, "png")
            np.save(box, row["box"])
            members = {
                "png": picture.getvalue(),
                "box.npy": box.getvalue(),
                "json": json.dumps({"judge": row["judge"]}).encode(),
            }
            if row["reward"] is not None:
                members["reward.txt"] = f"{row['reward']}\n".encode()
            for column, content in members.items():
                member = tarfile.TarInfo(f"{i}.{column}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return folder / "0.tar"


def as_dicts(rows, folder):
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


READERS = [
    *[(write, False) for write in (as_csv, as_jsonl, as_table, as_parquet, as_transformed)],
    *[(write, stream) for write in (as_shard, as_dicts) for stream in (False, True)],
    (as_table, True),
]


@pytest.mark.parametrize(("write", "stream"), READERS)
def test_each_reader_gives_each_picture_its_own_extras(write, stream, tmp_path):
    data = dk.source(write(rows_of(), tmp_path), extras=EXTRAS, stream=stream)
    assert not data.index.unused
    for batch in islice(dk.batches(data, 2), 6):
        assert_matched(batch)


@pytest.mark.parametrize(("write", "stream"), READERS)
def test_a_missing_or_ragged_value_is_refused_with_its_row(write, stream, tmp_path):
    rows = rows_of()
    rows[2]["reward"] = None
    rows[4]["box"] = [1, 2, 3]
    path = write(rows, tmp_path)
    faults = r"(?s)2(\]|\.png)?: its reward is missing.*4(\]|\.png)?: its box is an array of \(3,\)"
    with pytest.raises(dk.UserError, match=faults):
        dk.source(path, extras=EXTRAS, stream=stream)
    with pytest.raises(dk.UserError, match="rewrd"):
        dk.source(path, extras=["rewrd"], stream=stream)
    kept = dk.source(path, extras=EXTRAS, stream=stream, skip_broken=True)
    assert [sample.extras["box"][0] for sample in kept] == [0, 1, 3, 5]


def test_extras_pass_through_chains_workers_and_the_hold_out(tmp_path):
    rows = rows_of(20)
    whole_numbers = dk.source(rows[0:12:2], extras=EXTRAS, share=0.5, flip=True)
    data = dk.chain(dk.source(as_csv(rows, tmp_path), extras=EXTRAS, holdout=0.3), whole_numbers)
    for batch in [*islice(dk.batches(data, 1, workers=1), 8), next(dk.batches(data.held_out))]:
        assert_matched(batch)
    assert data.sources[1][0].extras["reward"].dtype == torch.float32

    with pytest.raises(dk.UserError, match="Only some sources have the extras box, judge"):
        dk.chain(whole_numbers, dk.source(rows, extras=["reward"]))
    (tmp_path / "metadata.csv").unlink()
    with pytest.raises(dk.UserError, match=r"Add a metadata\.csv"):
        dk.source(tmp_path, extras=["reward"])


def test_an_extra_keeps_its_other_role(tmp_path):
    rows = [{"image": row["image"], "prompt": row["judge"]} for row in rows_of()]
    for write in (as_csv, as_table, as_dicts):
        sample = dk.source(write(rows, tmp_path), extras=["prompt"])[1]
        assert sample.caption == sample.extras["prompt"] == "judge 1"


def test_a_column_of_text_that_is_called_reference():
    rows = [{"image": Image.new("L", (4, 4)), "reference": "Smith 2019"}]
    sample = dk.source(rows, extras=["reference"])[0]
    assert sample.extras == {"reference": "Smith 2019"} and not sample.paired
    with pytest.raises(dk.UserError, match=r"data\.0\.columns\.reference=null"):
        dk.source(rows)
    assert not dk.source(rows, columns={"reference": None})[0].paired


def test_a_late_row_of_a_stream_is_not_rounded_and_is_checked():
    rewards = [1] * 40 + [0.5, "high"]
    rows = [{"raw": [0.0], "reward": reward} for reward in rewards]
    samples = iter(dk.source(rows, raw=True, extras=["reward"], stream=True))
    assert [sample.extras["reward"].item() for sample in islice(samples, 41)] == rewards[:41]
    with pytest.raises(dk.UserError, match=r"\[41\]: its reward is text"):
        next(samples)


POINTS = 100 * torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 3
COLUMNS = {"x": POINTS.tolist(), "label": LABELS.tolist()}


@pytest.mark.parametrize(
    "make",
    [
        lambda: (POINTS, LABELS),
        lambda: TensorDataset(POINTS.double(), LABELS),
        lambda: COLUMNS,
        lambda: list(zip(POINTS, LABELS, strict=True)),
        lambda: datasets.Dataset.from_dict(COLUMNS),
        lambda: pandas.DataFrame(COLUMNS),
        lambda: lambda: zip(POINTS.numpy(), LABELS, strict=True),
    ],
)
def test_raw_samples_arrive_as_they_are(make):
    data = dk.source(make(), raw=True)
    assert torch.equal(torch.stack([sample.pixels for sample in data]), POINTS)
    batch = next(dk.batches(data, 12))
    order = batch.pixels[:, 0].argsort()[POINTS[:, 0].argsort().argsort()]
    assert torch.equal(batch.pixels[order], POINTS)
    assert torch.equal(torch.tensor(batch.labels)[order], LABELS)


def test_what_raw_data_cannot_do_is_refused(tmp_path):
    points = dk.source(POINTS, raw=True)
    for action, message in [
        (lambda: dk.source(POINTS), "set raw=True"),
        (lambda: dk.source(POINTS, raw=True, flip=True, resolution=8), "Leave resolution, flip"),
        (lambda: dk.source(POINTS.log(), raw=True), r"dataset\[\d+\]: it is not finite"),
        (lambda: dk.source([[1, 2], [3, 4], [5]], raw=True), r"\[2\]: it is an array of \(1,\)"),
        (lambda: dk.source({"x": POINTS, "y": POINTS}, raw=True), "Name the one to train on"),
        (lambda: dk.source(tmp_path, raw=True), "Cannot read raw data"),
        (lambda: dk.chain(points, rows_of()), r"raw samples of \(2,\) and pictures"),
        (lambda: dk.load("sit-nano", points), "a module of your own"),
        (lambda: dk.fit(tiny_sit(), points, steps=1), "a module of your own"),
        (points.show, "no pictures"),
        (lambda: dk.browse(points), "no pictures"),
    ]:
        with pytest.raises(dk.UserError, match=message):
            action()


class Scale(nn.Module):
    """A denoiser for samples of any shape."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x, t, condition):
        return self.weight * x


class Rewarded(dk.Denoise):
    def sample_weights(self, model, step):
        return step.batch.extras["reward"]


@pytest.mark.parametrize("shape", [(), (5, 1, 2, 1, 3)])
def test_raw_data_of_any_shape_trains_and_samples(shape):
    data = dk.source(torch.randn(40, *shape), raw=True, holdout=0.4)
    run = dk.fit(Scale(), data, steps=2, validation={"every": 2}, progress=False)
    assert run.model.raw_shape == shape and "held_out_loss" in run.history[-1]
    assert run.model.sample([{"num_inference_steps": 2}] * 3).shape == (3, *shape)


def test_a_preset_takes_raw_fields():
    data = dk.source(9 * torch.randn(4, 2, 4, 8), raw=True)
    model = dk.load("sit-nano", data, depth=1, width=16, heads=2)
    dk.fit(model, data, steps=1, progress=False)
    assert model.sample({"num_inference_steps": 1}).shape == (1, 2, 4, 8)


def test_a_raw_run_resumes_and_notices_a_changed_column(tmp_path):
    def train(steps, out, rewards):
        data = dk.source({"x": POINTS, "reward": rewards}, raw=True, extras=["reward"])
        settings = {"objective": Rewarded(), "batch_size": 5, "resume": True, "progress": False}
        return dk.fit(Scale(), data, steps=steps, out=tmp_path / out, **settings).model

    rewards = torch.arange(12.0)
    train(2, "stopped", rewards)
    resumed = train(4, "stopped", rewards)
    assert torch.equal(resumed.denoiser.weight, train(4, "whole", rewards).denoiser.weight)


class Preferring(dk.Addon):
    """Keeps the latents of each pair that it meets."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def encoders(self, model):
        return {"paired.target": model.vae}

    def losses(self, model, step):
        rejected = step.batch.of_pair("target")
        mean = model.vae.latents(rejected.encoded["latents"])
        assert torch.allclose(mean, model.encode(rejected.pixels), atol=1e-5)
        assert model.clean(rejected, step.generator).shape == step.clean.shape
        self.seen += step.batch.extras["rank"].tolist()
        return {}


def pairs_in(folder):
    """Each rejected picture is the negative of the chosen one."""
    levels = np.random.default_rng(0).integers(0, 256, (4, 16, 24, 3), np.uint8)
    for name in ("chosen", "rejected"):
        (folder / name).mkdir(parents=True)
    for i, chosen in enumerate(levels):
        Image.fromarray(chosen).save(folder / f"chosen/{i}.png")
        Image.fromarray(255 - chosen).save(folder / f"rejected/{i}.png")
    return [
        {"a": str(folder / f"chosen/{i}.png"), "b": str(folder / f"rejected/{i}.png"), "rank": i}
        for i in range(4)
    ]


def test_a_preference_pair_has_one_crop_and_flip(tmp_path):
    table = datasets.Dataset.from_list(pairs_in(tmp_path))
    varied = {"resolution": (16, 16), "crop": "random", "flip": True}
    for path, columns in [
        (tmp_path / "chosen", {"target": "../rejected"}),
        (tmp_path, {"target": "rejected"}),
        (table, {"image": "a", "target": "b"}),
    ]:
        for batch in islice(dk.batches(dk.source(path, columns=columns, **varied), 4), 3):
            assert torch.allclose(batch.paired["target"], -batch.pixels, atol=0.02)


@pytest.mark.parametrize("kind", [datasets.Dataset.from_list, list])
def test_the_cache_holds_both_pictures_of_a_pair(kind, tmp_path):
    rows = pairs_in(tmp_path / "pairs")
    model = dk.load("sit-nano", vae=tiny_vae(), depth=1, width=16, heads=2)

    def encoded(cache=tmp_path / "cache"):
        columns = {"image": "a", "target": "b"}
        data = dk.source(kind(rows), columns=columns, extras=["rank"], flip=True)
        addon = Preferring()
        run = dk.fit(model, data, epochs=2, addons=[addon], cache=cache, progress=False)
        assert sorted(addon.seen) == [0, 0, 1, 1, 2, 2, 3, 3]
        return [run.encoded[name]["encoded"] for name in ("latents", "paired.target") if cache]

    assert encoded() == [8, 8] and encoded() == [0, 0]
    Image.new("RGB", (24, 16), "red").save(rows[0]["b"])
    assert encoded()[0] == 0 and encoded(cache=None) == []
    with pytest.raises(dk.UserError, match="reads target pictures"):
        dk.fit(model, tmp_path / "pairs/chosen", steps=1, addons=[Preferring()])
