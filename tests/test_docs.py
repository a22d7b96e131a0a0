"""Every snippet in the manual runs: a page's blocks of each language as one script."""

import os
import re
import shutil
import subprocess
import sys
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import tomli
import torch

from benchmarks.runs import write_arcface_torch
from pyshard import PyshardWarning, convert, open_checkpoint
from pyshard.checkpoint import formats
from pyshard.models import dump_config, load_config
from tests.checkpoint.full_runs import small_iresnet
from tests.data_sets import records
from tests.models.conftest import NO_COMPILER
from tests.test_examples import SMALL, write_people

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# CI runs the Makefile's targets and installs the package itself. Here they need only make sense.
PRELUDE = f"""
set -eu
make() {{ command make --directory='{ROOT}' --dry-run "$@" >/dev/null; }}
pip() {{ test "$1" = install; }}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def run_command(command, folder):
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_STANDALONE": "1",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    environment = os.environ | variables | NO_COMPILER
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def run_page(page, folder):
    output = ""
    commands = {"sh": ["bash", "-c"], "python": [sys.executable, "-c"]}
    for language in sorted(commands, key=lambda name: PAGES[page].read_text().find(f"```{name}")):
        if script := "\n".join(blocks(page, language)):
            script = PRELUDE * (language == "sh") + script
            output += run_command([*commands[language], script], folder)
    return output


def write_data(folder):
    sets = records.unpack(folder)
    (sets / "header").rename(folder / "faces")
    (sets / "bin_py2" / "pairs.bin").rename(folder / "lfw.bin")
    torch.manual_seed(0)
    torch.save(small_iresnet((1, 1, 1, 1), positions=1).state_dict(), folder / "backbone.pt")


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p not in ("tutorial.md", "frameworks.md") and blocks(p, "(?:sh|python)")],
)
def test_the_snippets_run(cases, s3_server, tmp_path, page):
    s3_server.client.create_bucket(Bucket="faces")
    write_arcface_torch(tmp_path / "run", 1000, 8, 8)
    shutil.copytree(cases["paddle3_dynamic"].path, tmp_path / "paddle-run")
    (tmp_path / "old.txt").write_text("".join(f"person {n}\n" for n in range(1000)))
    (tmp_path / "new.txt").write_text("".join(f"person {n}\n" for n in range(500, 1200)))
    if page == "data.md":
        write_data(tmp_path)
    run_page(page, tmp_path)


@pytest.mark.parametrize("recipe", blocks("frameworks.md", "python")[1:], ids=lambda _: "")
def test_each_frameworks_recipe_trains_on_two_ranks_and_saves_every_class(tmp_path, recipe):
    (tmp_path / "train.py").write_text(blocks("frameworks.md", "python")[0] + recipe)
    run_command(["torchrun", "--nproc-per-node=2", "train.py"], tmp_path)
    saved = open_checkpoint(next(tmp_path.rglob("manifest.json")))
    assert saved.partition.sizes == (500, 500)


def test_the_example_format_is_found_written_and_read(cases, tmp_path, monkeypatch):
    (example,) = blocks("architecture.md", "python")
    (tmp_path / "mine.py").write_text(example)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    # Uncached, so that other tests never see it.
    monkeypatch.setattr(formats, "everything", formats.everything.__wrapped__)
    case = cases["unicom"]
    with pytest.warns(PyshardWarning, match="holds the head alone"):
        convert(case.path, tmp_path / "two", format="mine", world_size=2)
    convert(tmp_path / "two", tmp_path / "three", world_size=3)
    shards = [np.load(tmp_path / "three" / f"centres-{rank}.npy") for rank in range(3)]
    np.testing.assert_equal(np.concatenate(shards), case.expected["weight"])
    assert open_checkpoint(tmp_path / "three").format == "mine"


def test_the_table_of_folders_is_in_the_order_that_the_import_check_keeps():
    contracts = tomli.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    page = PAGES["architecture.md"].read_text()
    for contract, prefix in zip(contracts["contracts"], ["pyshard/", "checkpoint/"], strict=False):
        cells = re.findall(rf"^\| (`{prefix}.*?) \|", page, re.M)
        rows = [re.findall(rf"`{prefix}(\w+)", cell) for cell in cells]
        layers = [layer.split(" | ") for layer in reversed(contract["layers"])]
        assert list(chain(*rows)) == list(chain(*layers))


def test_the_tutorial_trains_survives_a_kill_fine_tunes_and_exports(tmp_path):
    write_people(tmp_path / "orl", 40)
    config = shutil.copytree(ROOT / "examples", tmp_path / "examples") / "faces.yaml"
    dump_config(load_config(config) | SMALL | {"steps": 60, "save_every": 5}, config)
    output = run_page("tutorial.md", tmp_path)
    assert re.search(r"resumed at step [1-5]?\d on 2 ranks", output)
    accuracies = [float(x) for x in re.findall(r"pairs.bin +240 +([\d.]+)%", output)]
    assert len(accuracies) == 2
    assert min(accuracies) > 75
    assert open_checkpoint(tmp_path / "runs/forty/step-000000060").num_classes == 40


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", PAGES[page].read_text())
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []
