"""Every `polu-export` command and Python snippet in the docs runs, on small stand-ins."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch

from polu_export.frontend.readers.factory import build
from polu_export.training.paper.claim import EDITION
from polu_export.training.paper.report import write_report
from polu_export.training.paper.trials import read_outcomes
from tests.helpers import ROOT, picture

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "samples" / "README.md"]
COMPARISONS = ROOT / "docs" / "comparison"
# What keeps a long job short. The last value of a flag wins.
SHORTER = {
    "train": "--epochs 1 --width 0.05 --device cpu",
    "compare": "--epochs 1 --width 0.05 --seeds 1 --experiment sharing --jobs 2 --device cpu",
    "--init": "--epochs 1 --device cpu",
    "bench": "--seconds 0",
    "--int8": "--max-drop 100",
}


def steps(page):
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            yield code
            continue
        for command in re.split(r"\n|&&", code.replace("\\\n", " ")):
            words = shlex.split(command, comments=True)
            if words and words[0].endswith("polu-export"):
                keys = ["--init"] if "--init" in words else SHORTER.keys() & words
                yield words[1:] + [word for key in keys for word in SHORTER[key].split()]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if list(steps(p))], ids=lambda p: str(p.relative_to(ROOT))
)
def test_page(page, cli, checkpoint, package, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "samples", "samples")
    shutil.copytree(package, "model_export")
    for name in ("model.pt", "samples/model.pt"):
        shutil.copy(checkpoint, name)
    for name in ("cifar10", "cifar100", "photos"):
        (tmp_path / name).symlink_to(data)
    picture(0, np.random.default_rng(0)).save("cat.jpg")
    torch.save(build("samples/own_network.py:Net").state_dict(), "own.pt")
    names = {}
    for step in steps(page):
        if isinstance(step, str):
            exec(step, names)
            for name in [name for name in names if name.startswith("test_")]:
                names.pop(name)()
        else:
            result = cli(*step)
            assert result.code == 0, step
            if "--json" in step:  # What is said of the data then goes to standard error.
                assert json.loads(result.out)
                assert "warning" not in result.err.lower(), step
            else:
                assert result.err == "", step


@pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_ci_runs_the_readmes_test_command():
    (command,) = (line for line in PAGES[0].read_text().splitlines() if line.endswith("bin/pytest"))
    assert command in (ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("folder", sorted(COMPARISONS.iterdir()), ids=lambda p: p.name)
def test_a_comparisons_tables_follow_from_its_recorded_runs(folder, tmp_path):
    options = json.loads((folder / "comparison.json").read_text())
    assert options.pop("edition") == EDITION
    tables = write_report(tmp_path, read_outcomes(folder), options)
    assert tables.read_text() == (folder / "README.md").read_text()
