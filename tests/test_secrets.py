"""A token in an address, and a tracker's key, reach no file, message or tracker."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from accelerate.tracking import LOGGER_TYPE_TO_CLASS
from PIL import Image

import diffusion_kit as dk
from diffusion_kit.testing import Interrupt, assert_same, tiny_sit, write_shard


class Signed(SimpleHTTPRequestHandler):
    def do_GET(self):
        super().do_GET() if "token=HUSH" in self.path else self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def address(tmp_path):
    write_shard(
        tmp_path / "served/0.tar", {f"{n}.png": Image.effect_noise((8, 8), 50) for n in range(8)}
    )
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Signed, directory=tmp_path / "served")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_run_resumes_with_new_secrets_and_writes_none(address, tmp_path, monkeypatch, caplog):
    sent = []

    class Tracker:  # in place of a service that needs a login
        requires_logging_directory = False

        def __init__(self, project, **options):
            assert options["api_key"].startswith("HUSH")

        def store_init_configuration(self, values):
            sent.append(values)

        start = finish = log = lambda *_, **__: None

    def train(secret, **options):
        data = dk.source(f"{address}/0.tar?token={secret}", channels=1)
        return dk.fit(
            tiny_sit(classes=0), data, steps=4, batch_size=2, cpu=True, progress=False, **options
        )

    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "wandb", Tracker)
    for secret, callbacks in [("HUSH1", [Interrupt(2)]), ("HUSH2", [])]:
        log = {"trackers": {"wandb": {"api_key": secret}}, "level": "debug"}
        run = train(secret, log=log, callbacks=callbacks, out=tmp_path / "run", resume=True)
    assert_same(run, train("HUSH3"))
    assert "0.tar/" in caplog.text and "HUSH" not in caplog.text + str(sent) and len(sent) == 2
    assert not [
        path for path in run.out.rglob("*") if path.is_file() and b"HUSH" in path.read_bytes()
    ]


@pytest.mark.parametrize(
    "path", ["{}/gone.tar?token=HUSH", "{}/0.zip?token=HUSH", "{}/0 .tar?token=HUSH"]
)
def test_an_error_holds_no_token(address, path):
    with pytest.raises(dk.UserError) as error:
        dk.source(path.format(address))
    assert address in str(error.value) and "HUSH" not in str(error.value)
