"""The samples run in the real servers."""

import http.client
import io
import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient
from google.protobuf import text_format
from PIL import Image
from torch import nn

import polu_export
from polu_export import Predictor
from polu_export.runtime.backends.onnx import Session
from tests.helpers import CLASSES, ROOT, needs
from tests.samples import offline

SECONDS = float(os.environ.get("POLU_EXPORT_SOAK_SECONDS", 6))
CLIENTS = 32


def post(port, content):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("POST", "/predict", content)
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def workers(server):
    return Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()


def megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def test_fastapi_refuses_small_files_of_huge_pictures(package, monkeypatch):
    monkeypatch.setenv("POLU_PACKAGE", str(package))
    client = TestClient(runpy.run_path(ROOT / "samples" / "fastapi_app.py")["app"])
    for size, status in {(8000, 7000): 413, (1, 5000): 413, (400, 300): 200}.items():
        Image.new("1", size).save(content := io.BytesIO(), "png")
        assert client.post("/predict", content=content.getvalue()).status_code == status
    assert client.post("/predict", content=b"no picture").status_code == 400


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("file", ["fast", "native"])
def test_fastapi_under_load_with_a_worker_killed(native_package, data, file):
    pictures = [path.read_bytes() for path in sorted(data.glob("test/*/1?.png"))]
    expected = [Predictor(native_package, file).predict(picture)[0] for picture in pictures]
    listener = socket.create_server(("127.0.0.1", 0), backlog=4 * CLIENTS)
    port, end = listener.getsockname()[1], float("inf")
    (command,) = re.findall(r" (gunicorn -.*)", (ROOT / "docs" / "walkthrough.md").read_text())
    options = ["--no-control-socket", "-b", f"fd://{listener.fileno()}"]
    server = subprocess.Popen(
        [sys.executable, "-m", *command.split(), *options],
        cwd=ROOT,
        env=os.environ | {"POLU_PACKAGE": str(native_package), "POLU_FILE": file},
        pass_fds=[listener.fileno()],
    )
    listener.close()

    def client(i):
        answered = dropped = 0
        while time.monotonic() < end:
            i = (i + 7) % len(pictures)
            try:
                status, (best,) = post(port, pictures[i])
            except (OSError, http.client.HTTPException):  # It was with the killed worker.
                dropped += 1
                continue
            assert (status, best["label"]) == (200, expected[i].label)
            assert best["probability"] == pytest.approx(expected[i].probability, abs=1e-5)
            answered += 1
        return answered, dropped

    try:
        assert post(port, b"no picture")[0] == 400
        end = time.monotonic() + SECONDS
        with ThreadPoolExecutor(CLIENTS) as pool:
            counts = pool.map(client, range(CLIENTS))
            time.sleep(SECONDS / 3)
            killed, survivor = workers(server)
            os.kill(int(killed), signal.SIGKILL)
            time.sleep(SECONDS / 6)
            before = megabytes(survivor)
            answered, dropped = np.array(list(counts)).T
        assert answered.min() > 0
        assert dropped.sum() <= CLIENTS
        assert megabytes(survivor) < before + 10
        assert len(set(workers(server)) - {killed}) == 2
    finally:
        server.terminate()
        server.wait()


def test_ray_gives_predicts_answers_once_however_often_it_runs(package, data, cli, tmp_path):
    isolated = [shutil.which("unshare") or "false", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made")
    folder = shutil.copytree(data / "train", tmp_path / "photos")
    odd = ["_DSC2.JPG", "_inner/a.png", "#1.png", "a b%20c.png", "why?.png", "[x]*.png", "é;1.png"]
    for name in [*odd, "notes.txt", ".hidden.png"]:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(folder / "red" / "0.png", folder / name)
    with tempfile.TemporaryDirectory(prefix="r") as short:  # Its sockets need a short path.
        start = [sys.executable, "-P", offline.__file__, short, ROOT / "samples" / "ray_folder.py"]
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        done = subprocess.run(
            [*isolated, *start, package, folder, tmp_path / "out"],
            env=os.environ | settings,
            capture_output=True,
            timeout=300,
        )
    if done.returncode == offline.NOT_ISOLATED:
        pytest.skip("a new network namespace has more than loopback")
    assert done.returncode == 0, done.stderr[-2000:].decode()
    rows = pq.read_table(tmp_path / "out").to_pylist()
    found = {row["path"]: row for row in rows}
    records = json.loads(cli("predict", package, folder, "--json").out)
    assert len(rows) == len(records) == 120 + len(odd)
    for record in records:
        row, best = found[record["image"]], record["predictions"][0]
        assert row["label"] == best["label"]
        assert row["probability"] == pytest.approx(best["probability"], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "dims"),
    [({}, [3, 16, 16]), ({"input": "uint8", "dynamic_size": True}, [-1, -1, 3])],
)
def test_the_triton_repository(checkpoint, tmp_path, options, dims):
    from tritonclient.grpc import model_config_pb2 as schema

    polu_export.export(checkpoint, out_dir=tmp_path / "p", triton=True, **options)
    (model,) = (tmp_path / "p" / "triton").iterdir()
    config = text_format.Parse((model / "config.pbtxt").read_text(), schema.ModelConfig())
    (given,), (gives,) = config.input, config.output
    assert (config.name, list(given.dims), list(gives.dims)) == (model.name, dims, [3])
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters)) == ("cuda", {"use_tf32": "0"})
    assert config.HasField("dynamic_batching") and config.max_batch_size > 1
    assert tuple((model / gives.label_filename).read_text().split()) == CLASSES
    dtype = {schema.TYPE_FP32: np.float32, schema.TYPE_UINT8: np.uint8}[given.data_type]
    batch = np.zeros((config.max_batch_size, *(20 if size < 0 else size for size in dims)), dtype)
    outputs = Session((model / "1" / "model.onnx").read_bytes()).run(
        {given.name: batch}, [gives.name]
    )
    assert outputs[gives.name].shape == (config.max_batch_size, 3)
    assert polu_export.check(tmp_path / "p").passed


@pytest.mark.parametrize(
    ("layers", "options", "dims"),
    [
        ([], {"dynamic_size": True}, "[1, -1, -1]"),
        ([nn.AdaptiveAvgPool2d(1)], {"classes": ["well", "ill"]}, "[1]"),
    ],
)
def test_triton_is_told_the_files_own_sizes_and_no_label_for_one_logit(
    layers, options, dims, tmp_path
):
    network, example = nn.Sequential(nn.Conv2d(3, 1, 3), *layers), np.zeros((1, 3, 8, 8))
    polu_export.export(network, example, tmp_path / "p", triton=True, **options)
    assert f"dims: {dims}\n}}" in (tmp_path / "p/triton/fast/config.pbtxt").read_text()


def test_the_github_workflow():
    done = subprocess.run([needs("actionlint"), ROOT / "samples" / "github-actions.yml"])
    assert done.returncode == 0
