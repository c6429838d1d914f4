"""Real processes: results, failures, launchers and the installed command."""

import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from parallel_cases import TORCHRUN
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.testing import Interrupt, randomize, tiny_sit, tiny_table, tiny_unet
from diffusion_kit.tiny_pipelines import tiny_clips, tiny_model

COMMAND = Path(sys.executable).with_name("diffusion-kit")
SGD = {"name": "sgd", "lr": 0.05}


class Witness(dk.Callback):
    """Leaves each rank's process id and last weights in a folder."""

    def __init__(self, folder):
        self.folder = folder

    def before_fit(self, run):
        (self.folder / f"{run.rank}.pid").write_text(str(os.getpid()))

    def after_fit(self, run):
        print(f"rank {run.rank} of {torch.distributed.get_world_size()}")
        torch.save(run.model.denoiser.state_dict(), self.folder / f"{run.rank}.pt")


def pids(folder):
    return [int(file.read_text() or 0) for file in folder.glob("*.pid")]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def lora_unet():
    model = dk.load(tiny_unet(dropout=0.2), lora={"rank": 2, "targets": ["conv1", "to_v"]})
    randomize(model.denoiser)
    return model


def test_two_ranks_that_accumulate_equal_one(tmp_path, capsys):
    """With LoRA, dropout layers, an EMA, a schedule, workers and uneven buckets."""
    data = [dk.source(tiny_table(5)), dk.source(tiny_table(2), resolution=(4, 8), repeats=2)]
    options = dict(
        epochs=3, batch_size=3, optimizer=SGD, schedule="cosine", ema={"decay": 0.5}, cpu=True
    )
    one = dk.fit(lora_unet(), data, accumulate=4, **options)
    two = dk.fit(
        lora_unet(),
        data,
        accumulate=2,
        devices=2,
        workers=1,
        callbacks=[Witness(tmp_path)],
        out=tmp_path,
        **options,
    )

    start, ours = lora_unet().denoiser.state_dict(), two.model.denoiser.state_dict()
    for name, weight in one.model.denoiser.state_dict().items():
        change = (weight - start[name]).norm()
        assert (change > 0) == ("lora_" in name) and (
            ours[name] - weight
        ).norm() <= 1e-3 * change, name
    for rank in (0, 1):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), ours, atol=0, rtol=0)
    assert_close(two.ema.weights, one.ema.weights)
    assert two.step == 3 and two.history == [pytest.approx(row, rel=1e-5) for row in one.history]
    assert [
        json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ] == two.history
    assert len({*pids(tmp_path), os.getpid()}) == 3 and "rank 1 of 2" in capsys.readouterr().out
    prompt = {"num_inference_steps": 2}
    assert dk.load(tmp_path).sample(prompt) == two.sample(prompt)


class Poison(dk.Addon):
    def losses(self, model, step):
        return {"poison": step.prediction.mean() / ("dataset[2]" not in step.batch.keys)}


@pytest.mark.slow
def test_ranks_skip_together_and_one_process_goes_on_from_their_checkpoint(tmp_path, quick_ranks):
    options = dict(
        steps=8, batch_size=1, optimizer=SGD, schedule="cosine", clip_norm=0.5, ema=0.5, cpu=True
    )
    options |= dict(addons=[Poison()], gradient_checkpointing=True, log={"gradients": True})
    kept, callbacks = dict(out=tmp_path / "run", resume=True), [Witness(tmp_path), Interrupt(4)]
    two = dk.fit(tiny_sit(), tiny_table(8), devices=2, callbacks=callbacks, **kept, **options)
    assert (two.step, two.skipped) == (4, 1)
    assert all("dataset[2]" in row["skipped_keys"] for row in two.history if "skipped" in row)
    assert_close(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), atol=0, rtol=0)

    resumed = dk.fit(two.model, tiny_table(8), accumulate=2, **kept, **options)
    one = dk.fit(tiny_sit(), tiny_table(8), accumulate=2, **options)
    assert_close(resumed.model.denoiser.state_dict(), one.model.denoiser.state_dict())
    assert_close(resumed.ema.weights, one.ema.weights)
    rates = [0.05 * (1 + math.cos(math.pi * k / 8)) / 2 for k in range(8)]
    assert [row["lr"] for row in resumed.history] == pytest.approx(rates) and resumed.skipped == 2


@pytest.mark.parametrize(
    ("fail", "kind", "message"),
    [
        (lambda: 1 / 0, RuntimeError, "(?s)Process 1 failed.*ZeroDivisionError"),
        pytest.param(
            lambda: dk.source("nowhere"),
            dk.UserError,
            "^There is no data at",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: psutil.Process().kill(), RuntimeError, "Process 1 died", marks=pytest.mark.sweep
        ),
    ],
    ids=["bug", "mistake", "killed"],
)
def test_one_failing_rank_stops_all_with_its_error(tmp_path, fail, kind, message, request):
    if kind is dk.UserError:  # the other cases start their processes as users' do
        request.getfixturevalue("quick_ranks")

    class Fail(dk.Callback):
        def after_step(self, run):
            if run.rank == 1:
                fail()

    with pytest.raises(kind, match=message):
        dk.fit(
            tiny_sit(),
            tiny_table(4),
            steps=10**6,
            devices=2,
            cpu=True,
            callbacks=[Witness(tmp_path), Fail()],
        )
    assert len(pids(tmp_path)) == 2 and not any(map(alive, pids(tmp_path)))


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    ("parallel", "accumulate"), [("fsdp", 2), pytest.param("pipeline", 1, marks=pytest.mark.sweep)]
)
def test_a_killed_shard_stops_all_and_leaves_a_checkpoint(tmp_path, parallel, accumulate):
    class Kill(dk.Callback):
        def after_step(self, run):
            if (run.rank, run.step) == (1, 3):
                psutil.Process().kill()

    options = dict(steps=5, optimizer=SGD, batch_size=2, cpu=True)
    kept = dict(out=tmp_path / "run", resume=True, checkpoint={"every": 2})
    with pytest.raises(RuntimeError, match="Process 1 died"):
        callbacks = [Witness(tmp_path), Kill()]
        dk.fit(
            tiny_sit(),
            tiny_table(5),
            devices=2,
            parallel=parallel,
            callbacks=callbacks,
            **kept,
            **options,
        )
    assert len(pids(tmp_path)) == 2 and not any(map(alive, pids(tmp_path)))
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000002"]

    runs = [
        dk.fit(tiny_sit(), tiny_table(5), accumulate=accumulate, **more, **options)
        for more in (kept, {})
    ]
    assert_close(*(run.model.denoiser.state_dict() for run in runs))


@pytest.mark.slow
def test_a_picture_that_one_rank_cannot_read_leaves_a_checkpoint(tmp_path, quick_ranks):
    """Under FSDP, where saving needs every rank."""
    (photos := tmp_path / "photos").mkdir()
    for number in range(4):
        Image.effect_noise((8, 8), 50).save(photos / f"{number}.png")

    class Vanish(dk.Callback):
        def after_step(self, run):
            if run.step == 2 and run.is_main:
                (photos / "3.png").rename(tmp_path / "3.png")

    data = dk.source(photos, flip=True)
    options = dict(steps=8, batch_size=1, optimizer=SGD, cpu=True, progress=False)
    kept = dict(out=tmp_path / "run", resume=True)
    with pytest.raises(dk.UserError, match=r"Cannot read .*3\.png"):
        dk.fit(
            tiny_sit(classes=0),
            data,
            devices=2,
            parallel="fsdp",
            callbacks=[Vanish()],
            **kept,
            **options,
        )
    (checkpoint,) = tmp_path.glob("run/checkpoints/*")
    assert checkpoint.name >= "step-000002"

    (tmp_path / "3.png").rename(photos / "3.png")
    resumed, unbroken = (
        dk.fit(tiny_sit(classes=0), data, accumulate=2, **more, **options) for more in (kept, {})
    )
    assert resumed.history == [pytest.approx(row, rel=1e-5) for row in unbroken.history]


@pytest.mark.slow
def test_ddp_synchronises_once_for_each_update_and_allows_unused_weights(quick_ranks):
    class Sometimes(dk.Addon):
        def setup(self, model):
            self.scale = torch.nn.Parameter(torch.ones(1))

        def losses(self, model, step):
            return (
                {"odd": (self.scale * step.prediction).square().mean()}
                if "dataset[0]" in step.batch.keys
                else {}
            )

    class Count(dk.Callback):
        def before_fit(self, run):
            self.before, self.calls = None, []
            for name in (
                ("all_reduce", "all_gather_object") if run.world_size > 1 else ()
            ):  # DDP's own bypass these
                setattr(
                    torch.distributed,
                    name,
                    partial(self.noted, name, getattr(torch.distributed, name)),
                )

        def noted(self, name, collective, *args, **options):
            self.calls.append(
                "vote" if args[2:] and args[2] else name
            )  # a vote names the hosts' own group
            return collective(*args, **options)

        def after_step(self, run):
            if run.world_size > 1:
                now = (
                    torch.distributed.group.WORLD._get_sequence_number_for_group()
                )  # counts every collective
                run.log(collectives=now - (self.before or now))
                run.log(**Counter(self.calls))
                self.before, self.calls = now, []

    def train(**options):
        options |= dict(steps=5, batch_size=1, optimizer=SGD, callbacks=[Count()], cpu=True)
        return dk.fit(tiny_sit(), tiny_table(5), addons=[Sometimes()], **options)

    two, one = train(devices=2, accumulate=4), train(accumulate=8)
    assert_close(two.settings.addons[0].scale, one.settings.addons[0].scale)
    last = two.history[-1]
    assert (last["all_reduce"], last["vote"]) == (1, 1) and "all_gather_object" not in last

    two, one = train(devices=2, accumulate=1), train(accumulate=2)
    assert two.history[-1]["collectives"] == last["collectives"] > 0
    odd = [[row.get("loss/odd") for row in run.history] for run in (one, two)]
    assert odd[1] == pytest.approx(odd[0]) and None in odd[0] and any(odd[0])
    assert two.samples == one.samples == 10


def test_a_run_that_cannot_be_sent_says_why(tmp_path):
    with pytest.raises(dk.UserError, match="before_fit"):
        dk.fit(
            tiny_sit(),
            tiny_table(4),
            steps=1,
            devices=2,
            cpu=True,
            callbacks=[Witness(threading.Lock())],
        )


@pytest.mark.slow
def test_ranks_exit_when_an_unguarded_script_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, pathlib, diffusion_kit as dk\n"
        "from diffusion_kit.testing import tiny_sit, tiny_table\n"
        "class Pid(dk.Callback):\n"
        "    def before_fit(self, run): "
        "pathlib.Path(f'{run.rank}.pid').write_text(str(os.getpid()))\n"
        "dk.fit(tiny_sit(), tiny_table(4), steps=10**6, devices=2, cpu=True, callbacks=[Pid()])\n"
    )
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as script:
        try:
            wait_for(lambda: len(pids(tmp_path)) == 2 and all(pids(tmp_path)))
        finally:
            script.kill()
    wait_for(lambda: not any(map(alive, pids(tmp_path))))


@pytest.fixture
def project(tmp_path):
    """A folder as a user would have it: captioned photos, a config, and a module of their own."""
    (tmp_path / "photos").mkdir()
    for i, size in enumerate([(40, 20), (40, 20), (30, 30), (20, 45), (64, 64)]):
        Image.effect_noise(size, 40).convert("RGB").save(tmp_path / f"photos/{i}.jpg")
        (tmp_path / f"photos/{i}.txt").write_text(f"noise {i}")
    (tmp_path / "mine.py").write_text(
        "import diffusion_kit as dk\n"
        "class Ranks(dk.Callback):\n"
        "    def __init__(self, scale): self.doubled = 2 * scale\n"
        "    def after_step(self, run): run.log(ranks=run.world_size * self.doubled)\n"
    )
    (tmp_path / "prompts.csv").write_text(
        "prompt,height,width,num_inference_steps\nnoise,10,18,2\nmore,,,2\n"
    )
    (tmp_path / "run.yaml").write_text(
        "model: {name: sit-nano, depth: 2}\n"
        "data: [{path: photos, resolution: 16}]\n"
        "optimizer: {name: sgd, lr: 1e-1}\n"
        "callbacks: [{name: mine.Ranks, scale: 0.5}]\n"
        "validation: {prompts: [prompts.csv]}\n"
        "steps: 3\nbatch_size: 2\ncpu: true\nout: run\n"
    )
    return tmp_path


def shell(*command, code=0, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
    return result


def last_row(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


@pytest.mark.slow
def test_train_then_sample_from_the_shell(project):
    result = shell(COMMAND, "train", project / "run.yaml", "devices=2")
    assert result.stderr.count("ignores captions") == 1 and "3/3" in result.stderr
    assert last_row(project / "run")["ranks"] == 2
    assert "scale: 0.5" in (project / "run/config.yaml").read_text()

    shell(
        sys.executable,
        "-m",
        "diffusion_kit",
        "sample",
        "run",
        "--prompts=prompts.csv",
        "--out=new",
        cwd=project,
    )
    assert [Image.open(file).size for file in sorted((project / "new").iterdir())] == [
        (18, 10),
        (24, 12),
    ]
    assert (
        "accumulate times devices was 2"
        in shell(COMMAND, "train", project / "run.yaml", code=2).stderr
    )


@pytest.mark.sweep  # in CI, the next test and test_parallel.py use torchrun
def test_ranks_under_torchrun_train_together(project):
    shell(
        COMMAND, "train", "run.yaml", "accumulate=2", "out=alone", "checkpoint.every=1", cwd=project
    )
    branch = "resume_from=alone/checkpoints/step-000001"
    shell(
        *TORCHRUN,
        "--nproc-per-node=2",
        "-m",
        "diffusion_kit",
        "train",
        "run.yaml",
        branch,
        cwd=project,
    )
    assert [
        json.loads(line)["ranks"]
        for line in (project / "run/metrics.jsonl").read_text().splitlines()
    ] == [1, 2, 2]
    assert_close(
        *(
            load_file(project / run / "final/diffusion_pytorch_model.safetensors")
            for run in ("run", "alone")
        )
    )


@pytest.mark.slow
def test_two_nodes_train_together(project):
    port = free_port()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
    ]
    train = [f"--master-port={port}", "-m", "diffusion_kit", "train", "run.yaml", "parallel=fsdp"]
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda node: shell(*torchrun, f"--node-rank={node}", *train, cwd=project), range(2)
            )
        )
    shell(COMMAND, "train", "run.yaml", "accumulate=2", "out=alone", cwd=project)
    assert last_row(project / "run")["ranks"] == 2 and list(
        project.glob("run/checkpoints/*/shard-*")
    )
    assert_close(
        *(
            load_file(project / run / "final/diffusion_pytorch_model.safetensors")
            for run in ("run", "alone")
        )
    )


@pytest.mark.slow
def test_accelerate_launch_forms_a_group_or_is_stopped(project):
    port = free_port()
    launch = [
        COMMAND.with_name("accelerate"),
        "launch",
        "--num_processes=2",
        f"--main_process_port={port}",
    ]
    train = ["-m", "diffusion_kit", "train", "run.yaml"]
    alone = subprocess.run([*launch, "--cpu", *train], cwd=project, capture_output=True, text=True)
    assert alone.returncode and "started one" in alone.stderr
    shell(*launch, "--multi_gpu", *train, cwd=project)
    assert last_row(project / "run")["ranks"] == 2


def test_a_text_encoder_gives_its_hidden_states_in_other_processes(quick_ranks):
    """SDXL is conditioned on the last but one."""
    one, two = (
        dk.fit(tiny_model("sdxl"), tiny_clips(2, 16), steps=1, batch_size=1, cpu=True, **options)
        for options in [{"accumulate": 2}, {"devices": 2}]
    )
    assert two.history == [pytest.approx(row, rel=1e-5) for row in one.history]
