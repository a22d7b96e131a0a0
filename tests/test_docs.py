"""Every snippet in the manual runs. `make docs` checks the links and the reference.

A page's `python` and `sh` blocks run in their order, in one process and one folder. A `yaml` block
that begins with a file name as a comment is written to that file. Other blocks are only shown.
"""

import os
import pickle
import re
import shlex
import shutil
import socket
import subprocess
import sys
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import tomli
import torch
from PIL import Image

from benchmarks.runs import write_arcface_torch
from pyshard import cli, open_checkpoint
from pyshard.data import RecordWriter
from pyshard.models import create_module, load_config
from tests.checkpoint.full_runs import small_iresnet
from tests.data_sets.people import write_people
from tests.models.conftest import NO_COMPILER
from tests.ranks import CONTEXT, LOOPBACK_ONLY
from tests.trainer.test_training import SMALL

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TESTED_APART = ("frameworks.md", "tutorial.md")
EXTRAS = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

# The tutorial runs in this environment, and on photographs that the test makes.
TUTORIAL_PRELUDE = """
set -eu
python3() { mkdir -p "$3/bin"; touch "$3/bin/activate"; }
pip() { test "$1" = install; }
curl() { cp "../${2##*/}" .; }
"""
# The real torchrun, but its ranks are forked, so that torch is imported once. The run is small.
FORKING_TORCHRUN = f"""#!{sys.executable}
import sys
import torch._dynamo
from torch.distributed.run import main
import pyshard.trainer.loop
line = sys.argv[1:]
place = line.index("-m")
line[place : place + 2] = [{str(ROOT / "pyshard/__main__.py")!r}]
for change in {[*SMALL, "batch_size=24", "steps=60", "save_every=5"]!r}:
    line += ["--set", change]
main(["--standalone", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path", *line])
"""


def labelled_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def blocks(page, language):
    return [text for label, text in labelled_blocks(page) if label == language]


def run_command(program, *arguments):
    """CI runs the Makefile's targets and installs the package, so those need only make sense."""
    if program == "pyshard":
        with pytest.raises(SystemExit, match=r"^0$"):
            cli.main(list(arguments))
    elif program == "make":
        subprocess.run(["make", f"--directory={ROOT}", "--dry-run", *arguments], check=True)
    else:
        assert (program, arguments[0]) == ("pip", "install")


def run_blocks(labelled, folder, environment):
    os.chdir(folder)
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    names = {"__name__": "__main__"}
    for language, text in labelled:
        if language == "python":
            exec(text, names)
        elif language == "sh":
            for line in text.splitlines():
                run_command(*shlex.split(line, comments=True))
        elif language == "yaml":
            Path(text.split()[1]).write_text(text)


def run_in_processes(labelled, folder, variables_by_process):
    """The processes are forked from a server that has imported torch, which saves seconds each."""
    shared = os.environ | LOOPBACK_ONLY | NO_COMPILER
    processes = [
        CONTEXT.Process(target=run_blocks, args=(labelled, folder, shared | own), daemon=False)
        for own in variables_by_process
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0, (folder / "output.log").read_text()[-6000:]
    finally:
        for process in processes:
            process.kill()


def write_noise_images(folder):
    """Writes faces/ and lfw.bin. There are only four pairs, since a stock network scores them."""
    random = np.random.default_rng(0)
    images = [folder / f"{number}.png" for number in range(16)]
    for image in images:
        Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(image)
    with RecordWriter(folder / "faces") as writer:
        for number, image in enumerate(images):
            writer.add(image.read_bytes(), number // 8)
    pairs = [images[number].read_bytes() for number in (0, 0, 1, 0, 1, 1, 0, 1)]
    (folder / "lfw.bin").write_bytes(pickle.dumps((pairs, [True, False] * 2)))
    write_people(folder / "photographs", 4)


@pytest.fixture(scope="module")
def files(cases, tmp_path_factory):
    """A folder with every file that the snippets take for granted."""
    folder = tmp_path_factory.mktemp("files")
    write_arcface_torch(folder / "run", 1000, 8, 8)
    mbf = create_module({"name": "mbf"}, embedding_size=128)
    write_arcface_torch(folder / "torch-run", 1000, 128, 1, model=mbf)
    shutil.copytree(cases["paddle3_dynamic"].path, folder / "paddle-run")
    (folder / "old.txt").write_text("".join(f"person {n}\n" for n in range(1000)))
    (folder / "new.txt").write_text("".join(f"person {n}\n" for n in range(500, 1200)))

    write_noise_images(folder)

    torch.manual_seed(0)
    torch.save(small_iresnet((1, 1, 1, 1), positions=49).state_dict(), folder / "backbone.pt")
    (folder / "model.yaml").write_text(blocks("exporting.md", "yaml")[0])
    small = create_module(load_config(folder / "model.yaml")["backbone"])
    torch.optim.swa_utils.update_bn([2 * torch.rand(16, 3, 32, 32) - 1], small)
    torch.save(small.state_dict(), folder / "small.pt")
    return folder


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in TESTED_APART and blocks(p, "sh") + blocks(p, "python")]
)
def test_the_snippets_run(files, request, tmp_path, page):
    if page == "storage.md":
        request.getfixturevalue("s3_server").client.create_bucket(Bucket="faces")
    folder = shutil.copytree(files, tmp_path / "work")
    run_in_processes(labelled_blocks(page), folder, [{}])


def test_the_extras_that_are_installed_exist():
    text = "".join(path.read_text() for path in PAGES.values())
    named = ",".join(re.findall(r"""["']\.\[([\w,]+)\]""", text)).split(",")
    assert set(named) <= EXTRAS.keys()


def torchrun_variables(world_size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "GROUP_RANK": "0",
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        "TORCHELASTIC_RUN_ID": "test",
        "WORLD_SIZE": str(world_size),
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]


@pytest.mark.parametrize("recipe", blocks("frameworks.md", "python")[1:], ids=lambda _: "")
def test_each_frameworks_recipe_trains_on_two_ranks_and_saves_every_class(tmp_path, recipe):
    script = blocks("frameworks.md", "python")[0] + recipe
    run_in_processes([("python", script)], tmp_path, torchrun_variables(2))
    saved = open_checkpoint(next(tmp_path.rglob("manifest.json")))
    assert saved.partition.sizes == (500, 500)


def test_the_table_of_folders_is_in_the_order_that_the_import_check_keeps():
    contracts = tomli.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    page = PAGES["architecture.md"].read_text()
    for contract, prefix in zip(contracts["contracts"], ["pyshard/", "checkpoint/"], strict=False):
        cells = re.findall(rf"^\| (`{prefix}.*?) \|", page, re.M)
        rows = [re.findall(rf"`{prefix}(\w+)", cell) for cell in cells]
        layers = [layer.split(" | ") for layer in reversed(contract["layers"])]
        assert list(chain(*rows)) == list(chain(*layers))


def test_the_tutorial_trains_survives_a_kill_and_exports(tmp_path):
    shutil.make_archive(tmp_path / "att_faces", "zip", write_people(tmp_path / "people", 40))
    source = tmp_path / "source"
    source.mkdir()
    (tmp_path / "torchrun").write_text(FORKING_TORCHRUN)
    (tmp_path / "torchrun").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    result = subprocess.run(
        ["bash", "-c", TUTORIAL_PRELUDE + "".join(blocks("tutorial.md", "sh"))],
        cwd=source,
        env=os.environ | LOOPBACK_ONLY | NO_COMPILER | {"PATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert re.search(r"Resumed at step [1-5]?\d, with world size 2", result.stdout)
    assert "a bug in pyshard" not in result.stderr
    in_torch, exported = re.findall(r"pairs.bin +300 +([\d.]+)%", result.stdout)
    assert float(in_torch) == float(exported) > 75
    assert open_checkpoint(tmp_path / "faces-tutorial/run/step-000000060").num_classes == 30
