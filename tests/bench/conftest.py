import shlex

import pytest

from pyshard.bench import timing
from pyshard.cli import main

TINY = "--classes 251 --width 24 --batch 8 --rounds 2"


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    monkeypatch.setattr(timing, "_MIN_SECONDS", 1e-9)


@pytest.fixture
def bench(capsys):
    """Runs the command at tiny sizes, unless told others. Gives status, output, errors."""

    def run(options=""):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(f"bench {TINY} {options}"))
        return exit.value.code, *capsys.readouterr()

    return run
