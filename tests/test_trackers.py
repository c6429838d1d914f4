"""Weights & Biases, offline, read back from the file that it would upload."""

import json

import pytest
from wandb.proto.wandb_internal_pb2 import Record

import diffusion_kit as dk
from diffusion_kit.testing import Interrupt, tiny_sit, tiny_table

BLOCK = 32768


def records(path):
    """The records of a LevelDB log.

    It has blocks of chunks, each with a checksum, a length and its place in a record.
    """
    raw, at, record = path.read_bytes(), 7, b""
    while at < len(raw):
        at += room if (room := -at % BLOCK) < 7 else 0
        length, place = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        record, at = record + raw[at + 7 : at + 7 + length], at + 7 + length
        if place in (1, 4):
            yield Record.FromString(record)
            record = b""


@pytest.mark.slow
def test_wandb_gets_every_row_under_one_id(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    options = dict(
        steps=4, log={"trackers": ["wandb"], "project": "foxes"}, out=tmp_path / "run", resume=True
    )
    for callbacks in ([Interrupt(2)], []):
        run = dk.fit(tiny_sit(), tiny_table(4), callbacks=callbacks, progress=False, **options)

    found = [
        record
        for path in sorted(run.out.glob("wandb/offline-*/*.wandb"))
        for record in records(path)
    ]
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in found
        if record.HasField("history")
    ]
    assert [(row["_step"], row["loss"]) for row in rows] == [
        (row["step"], row["loss"]) for row in run.history
    ]
    runs = [(record.run.run_id, record.run.project) for record in found if record.HasField("run")]
    assert (
        len(runs) >= 2
        and set(runs) == {(runs[0][0], "foxes")}
        and rows[0]["samples_per_second"] > 0
    )
    assert any(item.key == "optimizer.lr" for record in found for item in record.config.update)
