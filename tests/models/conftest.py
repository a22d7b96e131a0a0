import importlib
import os
from multiprocessing import forkserver

import pytest
import torch

from pyshard.models import ModuleRegistry

# NNCF then quantizes with plain torch operations, which spares minutes of compiling C++.
NO_COMPILER = {"CXX": "false", "TORCHDYNAMO_DISABLE": "1"}


@pytest.fixture(autouse=True, scope="package")
def environment(tmp_path_factory):
    importlib.import_module("tests.ranks")
    forkserver.ensure_running()  # Started later, it would hand these settings to all other tests.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        for name, value in NO_COMPILER.items():
            patch.setenv(name, value)
        patch.setenv("no_proxy", "127.0.0.1")
        yield {name: os.environ[name] for name in (*NO_COMPILER, "TORCH_EXTENSIONS_DIR")}


@pytest.fixture(autouse=True)
def registry():
    torch.manual_seed(0)
    with ModuleRegistry() as registry:
        yield registry


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "weights.pth")
        return tmp_path / "weights.pth"

    return save
