"""What depends on which libraries a process has imported, so each test has its own."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from pyshard import models
from pyshard.models import libraries
from tests.models import nets

SWITCHES = ("OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "NNCF_DEV", "ORT_DISABLE_TELEMETRY")
# The telemetry package also goes quiet when it sees these.
CI_MARKERS = ("CI", "TF_BUILD", "JENKINS_URL")


def python(script, folder, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in SWITCHES + CI_MARKERS}
    environment |= {"HOME": str(folder), "PYTHONPATH": str(nets.DATA.parents[2]), **variables}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_every_public_name_exists():
    assert all(callable(getattr(models, name)) for name in models.__all__)
    assert dir(models) == models.__all__


def test_configuration_and_questions_import_no_framework(tmp_path):
    script = """
import sys
from pyshard import models
models.dump_config({"net": models.ModuleConfig("a")}, "run.yaml")
models.strict_update(models.load_config("run.yaml"), {})
with models.no_nncf_trace():
    assert models.is_nncf_enabled() and not models.is_in_nncf_tracing()
print([name for name in ("torch", "nncf", "openvino") if name in sys.modules])
"""
    assert python(script, tmp_path) == "[]"


def test_without_the_extras_loading_works_and_the_rest_names_them(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["nncf", "openvino", "onnx", "onnxruntime", "fsspec"]))
import pytest, torch
from pyshard.models import *
from tests.models import nets

assert (is_nncf_enabled(), get_nncf_version()) == (False, None)
assert not is_accuracy_aware_training_set({"accuracy_aware_training": {}})
with no_nncf_trace(), nncf_trace():
    assert not is_in_nncf_tracing()
model, images = nets.Tiny(), torch.ones(2, 3, 8, 8)
for name in nets.QUANTIZED:
    load_checkpoint(model, nets.path(name), strict=True, weights="tuned")
    nets.assert_reproduces(model, name, "output_float_tuned")
for extra, call in [
    ("nncf", check_nncf_is_enabled),
    ("nncf", lambda: quantize(model, [images])),
    ("nncf", lambda: restore_quantized(model, nets.path("nncf3_qat"), images)),
    ("openvino", lambda: export(model, "net.xml", images)),
    ("onnx", lambda: export(model, "net.onnx", images)),
    ("url", lambda: load_checkpoint(model, "memory://a.pt")),
]:
    with pytest.raises(RuntimeError, match=rf"pip install 'pyshard\\[{extra}\\]'"):
        call()
print("done")
"""
    assert python(script, tmp_path) == "done"


# Nothing can leave the process: every message would go through the method that this replaces.
RECORDER = """
from openvino_telemetry.utils.sender import TelemetrySender
sent = []
TelemetrySender.send = lambda self, backend, message: sent.append(message)
"""


def test_the_recorder_hears_a_plain_import(tmp_path):
    assert python(RECORDER + "import openvino; print(len(sent) > 0)", tmp_path) == "True"


def test_telemetry_is_off_when_we_import_the_libraries(tmp_path):
    script = """
import os, sys, torch
from pyshard.models import export, quantize
from tests.models.nets import Tiny
assert "pytest" not in sys.modules  # NNCF mutes itself under it.
torch.manual_seed(0)  # Now and then, a random network loses too much in int8.
images = torch.randn(2, 3, 8, 8)
model = quantize(Tiny(), [images])
export(model, "net.xml", images)
export(model, "net.onnx", images)
print(sent, [name for name in os.listdir() if not name.startswith("net.")])
"""
    assert python(RECORDER + script, tmp_path) == "[] []"


@pytest.fixture
def installed(monkeypatch):
    def pretend(package, version):
        real = metadata.version
        monkeypatch.setattr(metadata, "version", lambda x: version if x == package else real(x))

    return pretend


def test_nncf_2_counts_as_absent(installed):
    installed("nncf", "2.19.0")
    assert (models.is_nncf_enabled(), models.get_nncf_version()) == (False, "2.19.0")
    with pytest.raises(RuntimeError, match=r"needs NNCF 3, and 2\.19\.0 is installed"):
        models.check_nncf_is_enabled()


def test_a_telemetry_package_that_ignores_the_switch_is_not_imported(installed, monkeypatch):
    installed("openvino_telemetry", "2025.2.0")
    monkeypatch.setitem(sys.modules, "openvino_telemetry", "so that it is put back")
    del sys.modules["openvino_telemetry"]
    libraries.require("onnx", "This test")
    assert sys.modules["openvino_telemetry"] is None
