"""Streams of shards: who reads what, and where a run goes on. Reads are counted by a server."""

import json
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import xxhash
from PIL import Image
from test_data_training import Scaled
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.data.shards.marks import remote_id
from diffusion_kit.testing import write_shard

SHARDS, ROWS = 32, 8


def picture(number):
    """One in five has another size, so that some batches are short."""
    return Image.new("L", (4, 4 if number % 5 else 6), number % 256)


def write(folder, shard, shift=0):
    numbers = range(ROWS * shard, ROWS * shard + ROWS)
    write_shard(folder / f"{shard:02}.tar", {f"{n}.png": picture(n + shift) for n in numbers})


@pytest.fixture
def folder(tmp_path):
    for shard in range(SHARDS):
        write(tmp_path / "shards", shard)
    return tmp_path / "shards"


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(Path(self.path).name)
        super().do_GET()

    def do_HEAD(self):
        if self.server.head_refusal:
            self.send_error(self.server.head_refusal)
        else:
            super().do_HEAD()

    def end_headers(self):
        file = Path(self.translate_path(self.path))
        if self.server.tags and file.is_file():
            self.send_header("ETag", f'"{xxhash.xxh64_hexdigest(file.read_bytes())}"')
        super().end_headers()

    def copyfile(self, source, outputfile):
        outputfile.write(source.read(self.server.cuts.pop() if self.server.cuts else -1))

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # or requests that come at once wait a second to be let in


@contextmanager
def serving(handler):
    with Server(("127.0.0.1", 0), handler) as server:
        server.asked = []
        server.root = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server(folder):
    """Serves the shards. `asked` has each GET's file, and `cuts` the next replies' lengths."""
    with serving(partial(Handler, directory=folder)) as server:
        server.cuts, server.tags, server.head_refusal = [], True, None
        server.address = f"{server.root}/{{00..{SHARDS - 1}}}.tar"
        yield server


def keys(data, count, **options):
    return [batch.keys for batch in islice(dk.batches(data, 2, **options), count)]


def train(data, steps, **options):
    usual = {"batch_size": 2, "optimizer": {"name": "sgd", "lr": 0.1}, "cpu": True}
    return dk.fit(Scaled(), data, steps=steps, progress=False, **usual | options)


@pytest.mark.parametrize(("world_size", "workers"), [(8, 0), (2, 2), (4, 3)])
def test_no_two_ranks_or_workers_fetch_the_same_shard(server, world_size, workers):
    data = dk.source(server.address, buffer=4, lanes=8)
    alone = keys(data, 48)
    server.asked.clear()
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "workers": workers, "prefetch": 1}
        assert keys(data, 48 // world_size, **options) == alone[rank::world_size]
    assert len(server.asked) >= 16 and set(Counter(server.asked).values()) == {1}


def test_ranks_that_do_not_divide_the_lanes_get_the_same_batches_and_a_warning(folder, caplog):
    data = dk.source(folder, stream=True, buffer=4)
    assert keys(data, 10, world_size=3) == keys(data, 30)[::3]
    assert "3 processes share 8 lanes, so each reads 3 times" in caplog.text


def test_a_resume_fetches_only_the_shards_at_its_place(server, tmp_path, caplog):
    data = dk.source(server.address, buffer=2, lanes=2)
    unbroken = train(data, 102)
    train(data, 100, out=tmp_path / "run")
    server.asked.clear()
    assert train(data, 102, out=tmp_path / "run", resume=True).history == unbroken.history
    assert len(server.asked) <= 2 * 3  # a stretch of 16 samples lies in at most three shards
    assert "other batches" not in caplog.text


def as_parquet(folder):
    for shard in range(8):
        pictures = [picture(ROWS * shard + n) for n in range(ROWS)]
        table = datasets.Dataset.from_dict({"image": pictures})
        table.to_parquet(folder / f"{shard}.parquet", batch_size=3)  # in several row groups
    return dk.source(f"{folder}/*.parquet", stream=True, buffer=2)


def as_repository(folder):
    (folder / "repository").mkdir()
    as_parquet(folder / "repository")
    return dk.source(folder / "repository", layout="hub", stream=True, buffer=2)


@pytest.mark.parametrize("make", [as_parquet, as_repository])
def test_workers_read_the_whole_of_their_own_parquet_files(make, folder):
    data = make(folder)
    alone = keys(data, 48)
    assert len({key for batch in alone for key in batch}) > 50
    assert len({batch[0].rpartition("[")[0] for batch in alone[:8]}) > 4  # side by side
    assert keys(data, 48, workers=2) == alone


def as_mix(folder):
    indexed = [picture(n) for n in range(7)]
    return [dk.source(folder, stream=True, buffer=2, share=0.6), dk.source(indexed)]


def as_function(folder):
    return dk.source(lambda: map(picture, range(9)), buffer=4)


@pytest.mark.parametrize(("make", "lanes"), [(as_parquet, 8), (as_mix, 8), (as_function, 1)])
def test_a_resumed_stream_trains_as_an_unbroken_one(make, lanes, folder, tmp_path):
    data = make(folder)
    for steps in (1, 23, 30):
        run = train(data, steps, accumulate=3, out=tmp_path / "run", resume=True)
    assert run.plan.order.lanes.count == lanes
    assert run.history == train(data, 30, accumulate=3).history


@pytest.mark.slow
def test_two_ranks_equal_one_and_each_goes_on_from_the_other(folder, tmp_path, quick_ranks):
    data = dk.source(folder, stream=True, buffer=2)
    train(data, 5, accumulate=2, out=tmp_path / "run")
    train(data, 19, devices=2, out=tmp_path / "run", resume=True)
    run = train(data, 30, accumulate=2, out=tmp_path / "run", resume=True)
    alone = train(data, 30, accumulate=2)
    assert run.samples == alone.samples < 120  # as some batches were short
    assert_close(run.history, alone.history, rtol=1e-5, atol=0)


class Miscount(dk.Callback):
    def before_fit(self, run):
        run.plan.order.lanes.count = 4 + 4 * run.rank


def test_ranks_that_count_other_lanes_are_stopped(folder, quick_ranks):
    data = dk.source(folder, stream=True, buffer=2)
    with pytest.raises(dk.UserError, match="disagree on the size"):
        train(data, 1, devices=2, callbacks=[Miscount()])


@pytest.mark.parametrize(
    "change",
    [
        partial(write, shard=SHARDS),
        partial(write, shard=20, shift=5),
        lambda folder: (folder / "20.tar").unlink(),
    ],
    ids=["added", "rewritten", "removed"],
)
def test_a_resume_refuses_changed_shards_and_takes_moved_ones(change, folder, tmp_path, caplog):
    def resume(folder, steps, **options):
        data = dk.source(folder, stream=True, buffer=2)
        return train(data, steps, out=tmp_path / "run", resume=True, **options)

    resume(folder, 2)
    moved = shutil.copytree(folder, tmp_path / "moved/shards", copy_function=shutil.copyfile)
    resume(moved, 3)
    assert "from its beginning" not in caplog.text
    change(moved)
    with pytest.raises(dk.UserError, match=r"data\.0\.shards changed"):
        resume(moved, 4)
    assert resume(moved, 4, accept_changes=True).step == 4
    assert "from its beginning" in caplog.text


def test_a_source_that_was_made_before_the_change_is_refused_too(folder, tmp_path):
    data = dk.source(folder, stream=True, buffer=2)
    train(data, 1, out=tmp_path / "run")
    write(folder, 20, shift=5)
    with pytest.raises(dk.UserError, match=r"data\.0\.shards changed"):
        train(data, 2, out=tmp_path / "run", resume=True)


def test_a_resume_warns_of_a_remote_shard_that_changed_at_its_place(
    server, folder, tmp_path, caplog
):
    server.tags = False  # and the sizes stay
    data = dk.source(server.address, buffer=2, lanes=2)
    train(data, 3, out=tmp_path / "run")
    for shard in range(SHARDS):
        write(folder, shard, shift=5)
    train(data, 5, out=tmp_path / "run", resume=True)
    assert "other batches than it gave before the checkpoint" in caplog.text


@pytest.mark.parametrize("head_refusal", [None, 403])
def test_remote_shards_are_known_by_their_tags_and_sizes(head_refusal, server, folder):
    flow = dk.source(server.address).flow
    first = flow.fetched_id()
    server.head_refusal = head_refusal
    server.asked.clear()
    assert flow.fetched_id() == first and len(server.asked) == (SHARDS if head_refusal else 0)
    assert dk.source(server.address + "?token=renewed").flow.fetched_id() == first
    found = [first]
    for change in [
        partial(write, folder, 20, shift=5),  # of the same size
        partial(setattr, server, "tags", False),
        partial((folder / "21.tar").write_bytes, b"shorter"),
        (folder / "22.tar").unlink,
    ]:
        change()
        found.append(flow.fetched_id())
    assert None not in found and len(set(found)) == 5


def test_a_resume_refuses_a_changed_remote_shard(server, folder, tmp_path):
    data = dk.source(server.address, buffer=2, lanes=2)
    resume = partial(train, data, out=tmp_path / "run", resume=True)
    resume(1)
    resume(2)
    write(folder, 20, shift=5)
    with pytest.raises(dk.UserError, match=r"data\.0\.files changed"):
        resume(3)
    assert resume(3, accept_changes=True).step == 3


class Busy(Handler):
    def do_GET(self):
        self.send_response(503)
        SimpleHTTPRequestHandler.end_headers(self)

    do_HEAD = do_GET


def test_a_server_that_does_not_answer_gives_a_warning_without_secrets(caplog):
    with serving(Busy) as server:
        assert remote_id([f"{server.root}/0.tar?token=secret"]) is None
        assert remote_id([server.root.replace("//", "//me:secret@") + "/0.tar"]) is None
    assert "0.tar has changed: HTTP Error 503" in caplog.text and "a password" in caplog.text
    assert "secret" not in caplog.text


class Hub(Handler):
    """Lists the files of a repository. `commits` has each one's hashes."""

    def do_GET(self):
        self.server.asked.append(self.path)
        reply = {"id": "our/set"}
        if "/tree/" in self.path:
            hashes = self.server.commits[self.path.partition("/tree/")[2].partition("/")[0]]
            reply = [
                {"type": "file", "path": f"data/{number}.parquet", "size": 9, "oid": each}
                for number, each in enumerate(hashes)
            ]
        self.send_response(200)
        SimpleHTTPRequestHandler.end_headers(self)
        self.wfile.write(json.dumps(reply).encode())


def test_the_hubs_files_are_known_by_their_hashes_and_not_by_their_commit(monkeypatch):
    with serving(Hub) as server:
        server.commits = {"first": "abcx", "same": "abcy", "other": "abdx"}
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.root)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.HfFileSystem, "cachable", False)
        first, same, other = (
            remote_id([f"hf://datasets/our/set@{commit}/data/{n}.parquet" for n in range(3)])
            for commit in server.commits
        )
    assert first == same != other and None not in (first, other)
    assert sum("/tree/" in path for path in server.asked) == 3


def test_a_local_repository_is_known_by_its_files(folder):
    flow = as_repository(folder).flow
    first = flow.fetched_id()
    shutil.copyfile(folder / "repository/0.parquet", folder / "repository/7.parquet")
    assert first and flow.fetched_id() != first


def test_a_connection_that_drops_within_a_sample_loses_no_caption(server, folder):
    members = {}
    for n in range(ROWS):
        members |= {f"{n}.png": picture(n), f"{n}.txt": str(n)}
    write_shard(folder / "00.tar", members)
    flow = dk.source(f"{server.root}/00.tar").flow
    server.cuts.append(5 * 1024)  # after the third picture
    assert [row.get("caption") for _, row in flow.rows(None)] == list(map(str, range(ROWS)))


def test_a_dropped_connection_loses_no_sample(server):
    data = dk.source(server.address, buffer=4, lanes=2)
    whole = keys(data, 12)
    server.cuts += [6000, 3000]
    assert keys(data, 12) == whole and not server.cuts


def test_a_second_split_is_refused_though_another_lane_reads_it(folder):
    write_shard(folder / "20.tar", {f"test/{n}.png": picture(n) for n in range(ROWS)})
    with pytest.raises(dk.UserError, match="has the splits test, train"):
        keys(dk.source(folder, stream=True, buffer=2), 200)
