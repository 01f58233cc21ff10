"""WebAssembly: on wasmtime, in Node, and in a browser."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

import numpy as np
import pytest
import wasmtime
from PIL import Image

import polu_export
from benchmarks.faults import seed_fault, wrong_variant
from polu_export import Predictor
from tests.helpers import needs, turned_jpeg

FILES = ("model.wasm", "model.int.wasm")
NAMES = ("<img src=x onerror=alert(1)>", "grün", 'a "b"')
IN_NODE = """
import { readFileSync } from "node:fs";
const [folder, file, pixels] = process.argv.slice(1);
const model = await (await import(`${folder}/model.mjs`)).load(...(file ? [file] : []));
const picture = { data: new Uint8ClampedArray(readFileSync(pixels)), width: 53, height: 37 };
const refusals = [{ ...picture, width: 52 }, { ...picture, data: [...picture.data] }].map((bad) => {
  try { model.classify(bad); } catch (error) { return error.message; }
});
const large = { data: new Uint8Array(4e6), width: 1000, height: 1000 };
const memory = [100, 100].map((times) => {
  while (times--) model.classify(times % 10 ? picture : large);
  return process.memoryUsage().external;
});
const input = [...model.preprocess(picture)], answer = model.classify(picture);
console.log(JSON.stringify({ answer, input, refusals, grown: memory[1] - memory[0] }));
"""
# It drops each photo on the page, and reports what the page then shows.
DRIVER = """<iframe src="index.html"></iframe><script type="module">
const frame = document.querySelector("iframe"), shown = {};
const status = () => frame.contentDocument.querySelector("[role=status]")?.textContent ?? "";
for (const name of ["Ready", ...%s]) {
  if (name !== "Ready") {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([await (await fetch(name)).blob()], name));
    frame.contentWindow.dispatchEvent(new DragEvent("drop", { dataTransfer }));
  }
  while (!status().includes(name)) await new Promise((done) => setTimeout(done, 10));
  const rows = [...frame.contentDocument.querySelectorAll("li")];
  shown[name] = [status(), rows.map((row) => [row.firstChild.textContent, +row.title])];
}
fetch("report", { method: "POST", body: JSON.stringify(shown) });
</script>"""
OFFLINE = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server"
)


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("wasm") / "package", polu_export.load(checkpoint)
    x = np.random.default_rng(0).random((100, 3, 16, 16), np.float32)
    flags = {"wasm": True, "int8": True, "data": x, "max_drop": 100, "classes": NAMES}
    polu_export.export(network, out_dir=folder, **flags)
    return folder


def test_it_is_gated_and_imports_nothing(folder):
    report = polu_export.check(folder)
    assert (report.passed, report.skipped) == (True, {})
    for name in FILES:
        assert len(report.file(name).layers) > 9
        assert not wasmtime.Module(wasmtime.Engine(), (folder / name).read_bytes()).imports


def test_a_seeded_fault_is_caught_and_located(folder, tmp_path):
    layer = seed_fault(copy := shutil.copytree(folder, tmp_path / "p"), FILES[0], wrong_variant, 0)
    wrong = polu_export.check(copy, files=["wasm"]).file(FILES[0]).first_fault
    assert layer in (wrong.name, *wrong.includes)


def test_without_wasmtime_it_is_listed_as_not_run(folder, cli, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "wasmtime", None)
    monkeypatch.delitem(sys.modules, "polu_export.runtime.backends.wasm", raising=False)
    result = cli("check", folder)
    assert (result.code, result.out.count("needs wasmtime")) == (0, 2)
    refused("needs wasmtime", "check", folder, "--file", "wasm")


def test_many_threads(folder):
    predictor, x = Predictor(folder, "wasm", threads=2), np.load(folder / "golden.npz")["input"]
    expected = predictor.logits(x)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda i: predictor.logits(x[i : i + 3]), range(24))
    assert all((y == expected[i : i + 3]).all() for i, y in enumerate(found))


@pytest.mark.parametrize("name", FILES)
def test_node_gives_the_answers_of_predict(folder, name, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (37, 53, 4), np.uint8)
    pixels[:20, :, 3] = 255
    pixels.tofile(tmp_path / "rgba")
    arguments = folder.as_uri(), name * (name != FILES[0]), tmp_path / "rgba"
    command = [needs("node"), "--input-type=module", "-e", IN_NODE, *arguments]
    found, predictor = json.loads(subprocess.check_output(command)), Predictor(folder, name)
    assert found["answer"] == [
        vars(p) | {"probability": pytest.approx(p.probability, abs=1e-6)}
        for p in predictor.predict(pixels, top=3)
    ]
    crop = predictor.contract.transform.read(pixels)
    assert found["input"] == predictor.contract.from_pixels(crop[None]).ravel().tolist()
    assert all("four bytes" in message for message in found["refusals"])
    assert found["grown"] < 4e6


def test_the_page_gives_the_answers_of_predict_and_uploads_nothing(folder, tmp_path):
    browser, site = needs("chromium"), shutil.copytree(folder, tmp_path / "site")
    photos = [turned_jpeg(site / f"{n}.jpg", n).name for n in (1, 6, 7)] + ["example.png", "a.png"]
    Image.new("RGBA", (30, 20), (200, 0, 0, 100)).save(site / "a.png")
    (site / "driver.html").write_text(DRIVER % [*photos, "manifest.json"])
    asked, reports = [], Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            reports.put((self.path, self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_):
            asked.append(self.path.lstrip("/"))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*OFFLINE.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (not os.geteuid())]
        address = f"http://127.0.0.1:{server.server_port}/driver.html"
        with subprocess.Popen([browser, *flags, address], stderr=subprocess.DEVNULL) as running:
            try:
                path, body = reports.get(timeout=120)
            finally:
                running.terminate()
                server.shutdown()
    assert path == "/report"
    assert {*asked} <= {"favicon.ico", *(file.name for file in site.iterdir())}
    shown, predictor = json.loads(body), Predictor(folder)
    for name in photos:
        every = predictor.predict(site / name, top=3)
        assert shown[name][1] == [[p.label, pytest.approx(p.probability, abs=1e-4)] for p in every]
    turned = [shown[name][1][0][1] for name in photos[:3]]
    assert np.diff(sorted(turned)).min() > 2e-4  # So a photo that was not turned would show.
    assert shown["manifest.json"][0].startswith("Cannot classify")
