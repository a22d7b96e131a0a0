"""CONTRIBUTING.md's examples are applied, as they stand, to a copy of the package."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pyshard
from benchmarks.runs import write_arcface_torch
from pyshard import _C

GUIDE = (Path(__file__).parent.parent / "CONTRIBUTING.md").read_text()
PRELUDE = """
import os, sys
# An editable install has a finder of its own, which would hide the copy.
sys.meta_path[:] = [each for each in sys.meta_path if "pyshard" not in type(each).__module__]
import numpy as np, pyshard, pytest
assert pyshard.__file__.startswith(os.getcwd())
"""
USES = {
    "margin": """
import pickle, torch
head = pickle.loads(pickle.dumps(pyshard.PartialFC(8, 50, margin=pyshard.SquaredFace(8, 0.3))))
embeddings, labels = torch.randn(4, 8), torch.arange(4)
unit = torch.nn.functional.normalize
cosines = unit(embeddings) @ unit(head.weight.detach()).T
cosines[labels, labels] -= 0.3 * (1 - cosines[labels, labels]) ** 2
expected = torch.nn.functional.cross_entropy(8 * cosines, labels)
torch.testing.assert_close(head(embeddings, labels), expected)
""",
    "format": """
with pytest.warns(pyshard.PyshardWarning):
    pyshard.convert("run", "two", format="mine", world_size=2)
pyshard.convert("two", "three", world_size=3)
shards = [np.load(f"three/centres-{rank}.npy") for rank in range(3)]
np.testing.assert_equal(np.concatenate(shards), pyshard.open_checkpoint("run").read("weight"))
assert pyshard.open_checkpoint("three").format == "mine"
""",
    "store": """
os.environ["RUN_ARCHIVE"] = os.getcwd()
assert pyshard.open_checkpoint("archive://run").path == "archive://run"
assert pyshard.verify("archive://run", "run")
with pytest.raises(pyshard.PyshardError, match="archive://new: such a URL is only read"):
    pyshard.convert("run", "archive://new")
""",
}


@pytest.mark.parametrize("kind", USES)
def test_one_file_and_one_line_add_it(tmp_path, kind):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(pyshard.__file__).parent, tmp_path / "pyshard", ignore=ignored)
    shutil.copy(_C.__file__, tmp_path / "pyshard")
    write_arcface_torch(tmp_path / "run", 100, 8, 4)

    section = GUIDE.split(f"## Add a {kind}\n")[1].split("\n## ")[0]
    ((path, source),) = re.findall(r"```python\n# (\S+)\n(.*?)```", section, re.S)
    (tmp_path / path).write_text(source)
    for path, before, line in re.findall(r"```diff\n--- (\S+)\n (.*\n)\+(.*\n)```", section):
        text = (tmp_path / path).read_text()
        (tmp_path / path).write_text(text.replace(before, before + line))

    subprocess.run([sys.executable, "-c", PRELUDE + USES[kind]], cwd=tmp_path, check=True)
