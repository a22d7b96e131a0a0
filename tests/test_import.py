import shutil
import subprocess
import sys
from pathlib import Path

import lazy_loader

import pyshard


def test_the_unbuilt_source_folder_says_that_it_hides_the_package(tmp_path):
    (tmp_path / "pyshard").mkdir()
    shutil.copy(pyshard.__file__, tmp_path / "pyshard")
    # Without site, the editable installation cannot supply the extension.
    result = subprocess.run(
        [sys.executable, "-S", "-c", "import pyshard"],
        cwd=tmp_path,
        env={"PYTHONPATH": str(Path(lazy_loader.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "start Python from another folder" in result.stderr
