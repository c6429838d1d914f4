"""The data of the pages on large sets and throughput. As a script, it measures one start."""

import csv
import json
import re
import sys
import tarfile
import time
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image


def tiny_pictures(count, rng):
    """PNG files of 8x8 pixels, all different."""
    for levels in rng.integers(0, 256, (count, 8, 8, 3), np.uint8):
        Image.fromarray(levels).save(file := BytesIO(), "png", compress_level=0)
        yield file.getvalue()


def photographs(count, rng):
    """JPEG files of 256x256 pixels, cut from one photograph."""
    from matplotlib.cbook import get_sample_data

    portrait = Image.open(get_sample_data("grace_hopper.jpg"))
    for left, top in rng.integers(0, 256, (count, 2)).tolist():
        portrait.crop((left, top, left + 256, top + 256)).save(
            file := BytesIO(), "jpeg", quality=90
        )
        yield file.getvalue()


def write_set(folder, shards, rows, pictures, suffix):
    """Write the same captioned pictures as tar shards and as parquet files, unless they exist."""
    import pyarrow.parquet

    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        last_written = folder / f"{shard:03}.parquet"
        if last_written.exists():
            continue
        files = list(pictures(rows, np.random.default_rng(shard)))
        numbers = range(shard * rows, (shard + 1) * rows)
        captions = [
            f"a small picture of nothing much, which is number {n} of its set" for n in numbers
        ]
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            for number, file, caption in zip(numbers, files, captions, strict=True):
                for column, content in [(suffix, file), ("txt", caption.encode())]:
                    member = tarfile.TarInfo(f"{number:09}.{column}")
                    member.size = len(content)
                    archive.addfile(member, BytesIO(content))
        cells = [{"bytes": file, "path": None} for file in files]
        unfinished = folder / "unfinished"
        pyarrow.parquet.write_table(pyarrow.table({"image": cells, "text": captions}), unfinished)
        unfinished.rename(last_written)


def write_folder(folder, shard):
    """Write a shard's files to `pictures`, and list them in list.csv, unless that exists."""
    if (folder / "list.csv").exists():
        return
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    with tarfile.open(shard) as archive:
        for member in archive:
            (folder / "pictures" / member.name).write_bytes(archive.extractfile(member).read())
    with (folder / "list.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "caption", "reward"])
        for number, text in enumerate(sorted(folder.glob("pictures/*.txt"))):
            writer.writerow([f"pictures/{text.stem}.png", text.read_text(), number / 8])


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def _start(files, stream):
    """All from `source` to the end of a run of one update, with its folder and checkpoint."""
    import diffusion_kit as dk

    data = dk.source(files, stream=stream)
    model = dk.load("sit-nano", data, depth=1)
    with TemporaryDirectory() as out:
        dk.fit(model, data, steps=1, out=out, progress=False, cpu=True)


def main(small, files, stream):
    """Start on `small`, which pays for the imports, and then on `files`."""
    began = time.perf_counter()
    _start(small, stream)
    figures = {"imports": time.perf_counter() - began, "before": _megabytes("VmHWM")}
    began, cpu_began = time.perf_counter(), time.process_time()
    _start(files, stream)
    figures |= {"wall": time.perf_counter() - began, "cpu": time.process_time() - cpu_began}
    print(json.dumps(figures | {"peak": _megabytes("VmHWM")}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], stream=sys.argv[3] == "True")
