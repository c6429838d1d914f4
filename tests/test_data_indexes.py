"""Indexes: what a start reads, what it keeps, and what it leaves."""

import gc
import json
import os
import pickle
import sys
from functools import partial
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import diffusion_kit as dk
from diffusion_kit.data.readers import tables, values
from diffusion_kit.data.readers.layouts import read as read_path
from diffusion_kit.data.readers.tables import read_parquets
from diffusion_kit.data.shards import shard_index
from diffusion_kit.data.shards.shard_index import read_shards
from diffusion_kit.testing import write_shard
from diffusion_kit.train.checkpoint.identity import _of_source


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSION_KIT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def picture(number, side):
    shape = (side, side + number % 2, 3)
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, shape, np.uint8))


def write_tar(folder, shard, numbers, side=2):
    members = {}
    for n in numbers:
        members |= {f"{n}.png": picture(n, side), f"{n}.txt": f"it's {n}", f"{n}.cls": str(n % 3)}
    return write_shard(folder / f"{shard}.tar", members)


def write_parquet(folder, shard, numbers, side=2):
    def png(number):
        picture(number, side).save(file := BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    rows = [{"image": png(n), "text": f"it's {n}", "label": n % 3} for n in numbers]
    folder.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{shard}.parquet")
    return str(folder / f"{shard}.parquet")


def read_mapped(files, name, columns):
    """As parquet files are read when they are too large to hold."""
    return read_parquets(files, name, columns, in_memory=0)


KINDS = pytest.mark.parametrize(
    ("write", "read"),
    [(write_tar, read_shards), (write_parquet, read_mapped)],
    ids=["tar", "parquet"],
)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def stored(home):
    return {
        path: (path.stat().st_ino, path.stat().st_size)
        for path in home.rglob("*.*")
        if path.is_file()
    }


@KINDS
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of reads")
def test_an_added_shard_is_the_only_one_that_is_read_and_checked(write, read, tmp_path, home):
    files = [write(tmp_path / "data", n, range(4 * n, 4 * n + 4), side=96) for n in range(11)]
    read(files[1:], "data", {})
    notes = stored(home)
    before = bytes_read()
    index = read(files, "data", {})  # in front, so that every other row has a new number
    assert bytes_read() - before < 4 * Path(files[0]).stat().st_size
    assert notes.items() < stored(home).items()  # what was checked again would be written again
    assert len(stored(home)) == 11 * len(notes) // 10
    assert index.captions == [f"it's {n}" for n in range(44)]
    assert index.main["width"].tolist() == [96, 97] * 22


@KINDS
def test_a_changed_shard_is_seen_and_leaves_nothing_of_its_old_self(write, read, tmp_path, home):
    files = [write(tmp_path / "data", n, range(2), side=32) for n in range(2)]
    earlier = read(files, "data", {})
    count = len(stored(home))
    Path(files[0]).chmod(0o444)
    read(files, "data", {})
    write(tmp_path / "data", 1, [7], side=16)
    index = read(files, "data", {})
    assert (index.captions[2], index.item(2).main.height) == ("it's 7", 16)
    assert len(stored(home)) == count
    assert earlier.captions[2] == "it's 0"  # what is mapped stays as it was


@KINDS
def test_an_index_holds_no_python_object_for_each_row(write, read, tmp_path):
    files = [write(tmp_path / "data", n, range(500 * n, 500 * n + 500)) for n in range(2)]
    read(files, "data", {})
    gc.collect()
    before = sys.getallocatedblocks()
    index = read(files, "data", {})
    gc.collect()
    assert sys.getallocatedblocks() - before < 500
    copy = pickle.loads(pickle.dumps(index))
    assert copy.captions == index.captions and copy.item(999).read() == index.item(999).read()


def write_folder(folder, layout, rewards):
    """The same small picture for each of `rewards`, which a manifest has as a column."""
    rows = []
    picture(0, 2).save(content := BytesIO(), "png")
    for n, reward in enumerate(rewards):
        file = folder / (
            f"{n % 3 + 1}_fox/{n}.png" if layout in ("kohya", "classes") else f"{n}.png"
        )
        file.parent.mkdir(exist_ok=True, parents=True)
        file.write_bytes(content.getvalue())
        if layout in ("sidecars", "kohya"):
            file.with_suffix(".txt").write_text(f"it's {n}")
        rows.append(
            {"file_name": file.name, "text": f"it's {n}", "split": "train", "reward": reward}
        )
    if layout == "jsonl":
        (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    if layout == "csv":
        lines = [rows[0], *(map(str, row.values()) for row in rows)]
        (folder / "metadata.csv").write_text("\n".join(map(",".join, lines)))


@pytest.mark.parametrize(
    "layout",
    [
        "sidecars",
        "csv",
        *(pytest.param(each, marks=pytest.mark.sweep) for each in ["classes", "kohya", "jsonl"]),
    ],
)
def test_nor_does_that_of_a_folder_or_a_manifest(layout, tmp_path):
    write_folder(tmp_path / "data", layout, [n / 2 for n in range(400)])
    options = {"extras": ["reward"]} if layout in ("csv", "jsonl") else {"layout": layout}
    for _ in range(2):  # a cold start and a warm one each fill some caches, once
        read_path(tmp_path / "data", **options)
    gc.collect()
    before = sys.getallocatedblocks()
    index = read_path(tmp_path / "data", **options)
    gc.collect()
    assert sys.getallocatedblocks() - before < 300
    copy = pickle.loads(pickle.dumps(index))
    assert copy.captions == index.captions and copy.item(399).read() == index.item(399).read()
    assert copy.item(399).values == ({"extras.reward": 199.5} if "extras" in options else {})


def write_rewards(folder, layout, rewards):
    if layout == "tar":
        members = {}
        for n, reward in enumerate(rewards):
            members |= {f"{n}.png": picture(n, 2), f"{n}.json": json.dumps({"reward": reward})}
        write_shard(folder / "0.tar", members)
    elif layout == "parquet":
        file = write_parquet(folder, 0, range(len(rewards)))
        table = pyarrow.parquet.read_table(file).append_column("reward", [rewards])
        pyarrow.parquet.write_table(table, file)
    else:
        write_folder(folder, layout, rewards)


@pytest.mark.parametrize("layout", ["tar", "parquet", "csv", "jsonl"])
def test_an_extra_is_checked_again_only_if_it_is_broken_or_changed(layout, tmp_path, monkeypatch):
    checked = []
    value_of = values.value_of
    monkeypatch.setattr(values, "value_of", lambda cell: checked.append(cell) or value_of(cell))

    def start():
        checked.clear()
        column = read_path(tmp_path / "data", extras=["reward"]).values["extras.reward"]
        return len(checked), column.kind.dtype, column.faults, list(column.digests)

    write_rewards(tmp_path / "data", layout, [1, None, 3])
    count, *found = start()
    assert count == 3 and found[:2] == ["int64", {1: "is missing"}]
    assert start() == (1, *found)
    write_rewards(tmp_path / "data", layout, [1.5, 2.5, 3.5])
    digests = list(values.Column([1.5, 2.5, 3.5]).digests)
    assert (start(), start()) == ((3, "float32", {}, digests), (0, "float32", {}, digests))


ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's list of mappings")


def mapped_and_open(home):
    return Path("/proc/self/maps").read_text().count(str(home)), len(os.listdir("/proc/self/fd"))


@ON_LINUX
def test_shards_past_the_limit_on_mappings_are_read_and_none_stays_open(
    tmp_path, home, monkeypatch
):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    assert limit // 4 < shard_index.mappable(limit) < limit // 2
    monkeypatch.setattr(shard_index, "mappable", partial(min, 5))
    files = [write_tar(tmp_path / "data", n, [n]) for n in range(20)]
    _, open_before = mapped_and_open(home)
    for _ in ("cold", "warm"):
        index = read_shards(files, "data", {})
        assert index.captions == [f"it's {n}" for n in range(20)]
        mappings, open_files = mapped_and_open(home)
        assert mappings == 5 and open_files <= open_before


@ON_LINUX
def test_parquet_files_past_that_limit_are_held_if_small_and_else_refused(
    tmp_path, home, monkeypatch
):
    files = [write_parquet(tmp_path / "data", n, [n]) for n in range(20)]
    _, open_before = mapped_and_open(home)
    for spare, expected in [(20, 20), (19, 0)]:
        monkeypatch.setattr(tables, "mappable", partial(min, spare))
        index = read_mapped(files, "data", {})
        mappings, open_files = mapped_and_open(home)
        assert len(index.keys) == 20 and mappings == expected and open_files <= open_before
    monkeypatch.setattr(tables, "_MOST_IN_MEMORY", 0)
    with pytest.raises(dk.UserError, match=r"20 parquet files are more.*stream"):
        read_mapped(files, "data", {})


def test_a_first_start_lists_the_notes_once_and_not_for_each_shard(tmp_path, home, monkeypatch):
    files = [write_tar(tmp_path / "data", n, [n]) for n in range(10)]
    listed = []
    glob = Path.glob
    monkeypatch.setattr(Path, "glob", lambda path, *rest: listed.append(path) or glob(path, *rest))
    read_shards(files, "data", {})
    assert listed.count(home / "notes") == 2  # for the old ones, and the unfinished ones


def test_a_broken_picture_is_named_at_every_start(tmp_path):
    write_shard(tmp_path / "data/0.tar", {"a.png": picture(0, 2)})
    write_shard(tmp_path / "data/1.tar", {"b.png": picture(0, 2), "c.png": "no picture"})
    for _ in range(2):
        with pytest.raises(dk.UserError, match=r"1 sample\(s\) cannot be read.*\n.*1\.tar/c: "):
            dk.source(tmp_path / "data")


@KINDS
def test_data_is_read_where_no_note_can_be_written(write, read, tmp_path, home):
    home.write_text("a file, where a folder should be")
    index = read([write(tmp_path / "data", 0, range(2))], "data", {})
    assert index.captions == ["it's 0", "it's 1"] and not index.faults


def test_mapped_parquet_files_may_differ_in_their_columns(tmp_path):
    files = [write_parquet(tmp_path, n, [n]) for n in range(2)]
    without_text = pyarrow.parquet.read_table(files[1]).drop_columns("text")
    pyarrow.parquet.write_table(without_text, files[1])
    assert read_mapped(files, "data", {}).captions == ["it's 0", ""]


@pytest.mark.parametrize(
    ("write", "released"),
    [
        (
            write_tar,
            [
                [[1], [8, 4, 12], [6, 10, 2], [13, 3, 5], [12, 8, 10], [3, 13, 5], [6, 2, 4]],
                "#d416e575bc9a33c3",
                "#970714f01941451a",
            ],
        ),
        (
            write_parquet,
            [
                [[0, 4, 10], [1], [7, 11, 3], [6, 8], [9, 5, 13], [14, 2, 12], [14, 6, 12]],
                "#f4a936661f22fa02",
                "#becd84e4db4a9e12",
            ],
        ),
    ],
    ids=["tar", "parquet"],
)
def test_the_order_and_the_identity_are_those_that_stored_runs_have(write, released, tmp_path):
    for shard in range(3):
        write(tmp_path / "data", shard, range(5 * shard, 5 * shard + 5))
    data = dk.source(tmp_path / "data", holdout=0.2 if write is write_tar else 0)
    batches = islice(dk.batches(data, 3, seed=5), 7)
    order = [[int(caption.split()[1]) for caption in batch.captions] for batch in batches]
    identity = _of_source(data)
    assert [order, identity["captions"], identity["labels"]] == released
