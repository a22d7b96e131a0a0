"""What we rely on in NNCF, though it does not promise it."""

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pyshard import private_api
from pyshard.models import quantize
from pyshard.models.libraries import require
from pyshard.models.quantization.private_api import is_recomputing_outside_nncf, record_nncf_calls
from pyshard.private_api import NNCF_HOOKS
from tests.models.nets import Tiny


def test_nncf_names_its_hooks_and_its_tracing_can_be_switched():
    class Watching(Tiny):
        def forward(self, x):
            self.seen = [private_api.is_nncf_tracing()]
            assert len(private_api.active_nncf_modes()) == self.seen[0]
            with private_api.nncf_tracing(enabled=False):
                self.seen.append(private_api.is_nncf_tracing())
            return super().forward(x)

    images = torch.randn(2, 3, 8, 8)
    model = quantize(Watching(), [images])
    model(images)
    assert model.seen == [True, False]
    assert NNCF_HOOKS in dict(model.named_children())


def test_nncf_reports_each_call_with_its_name_and_modules():
    require("nncf.torch", "This test")
    model = nn.ModuleDict({"layer": nn.Linear(2, 2)})
    model.forward = lambda x: model["layer"](x).relu()
    calls = record_nncf_calls(model, (torch.ones(1, 2),))
    assert [call.name for call in calls] == ["layer/linear/0", "/relu/0"]
    assert calls[0].modules == [model, model["layer"]]
    assert_close(calls[1].function(torch.tensor(-1.0)), torch.tensor(0.0))


def test_a_pass_that_backward_repeats_outside_nncf_is_told_from_the_first():
    seen = []

    def layer(x):
        seen.append(is_recomputing_outside_nncf())
        return x.sin()

    checkpoint(layer, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    assert seen == [False, True]
