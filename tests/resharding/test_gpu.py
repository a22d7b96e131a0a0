"""Streams, launches and several devices. test_kernels.py checks the kernels' values."""

from itertools import accumulate

import pytest
import torch

from pyshard import Partition, PyshardError, reshard, sliced_concat
from tests import standin

pytestmark = pytest.mark.gpu


@pytest.mark.standin
@pytest.mark.parametrize(("regions", "expected"), [(1, 1), (26, 1), (27, 2)])
def test_up_to_26_regions_are_one_launch(regions, expected):
    shards = [torch.randn(10, 64, device="cuda") for _ in range(regions)]
    shards[0] = shards[0].T.contiguous().T
    with standin.launches() as launches:
        (result,) = reshard(shards, 1, dtype=torch.float16)
    assert [each.name.startswith("pyshard::") for each in launches] == [True] * expected
    assert torch.equal(result, torch.cat(shards).half())


@pytest.mark.standin
@pytest.mark.parametrize("gpu", [0, 1])
def test_the_launch_is_on_its_devices_current_stream_and_nothing_waits(gpu):
    shards = [torch.nn.Parameter(torch.randn(10, 8, device=f"cuda:{gpu}")) for _ in range(8)]
    out = [torch.zeros(8, 40, device=f"cuda:{gpu}") for _ in range(2)]
    stream = torch.cuda.Stream()
    with torch.cuda.device(gpu), torch.cuda.stream(stream):
        with torch.cuda.device(0), standin.launches() as launches:
            reshard(shards, 6)
            reshard(shards, 2, out_class_axis=1, out=out)
        assert torch.cuda.current_device() == gpu
    assert [(each.stream, each.waits) for each in launches] == [(stream.cuda_stream, False)] * 2


@pytest.mark.hardware
def test_work_is_queued_on_the_current_stream_without_waiting():
    source, out = torch.zeros(4096, 64, device="cuda"), torch.zeros(4096, 64, device="cuda")
    sliced_concat([(source, 0, 4096)], out=out)  # The first launch of a kernel loads it.
    source.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
        source.fill_(1)
        sliced_concat([(source, 0, 4096)], out=out)
        assert not stream.query()
    stream.synchronize()
    assert (out == 1).all()


@pytest.mark.hardware
def test_a_cuda_graph_can_capture_a_reshard():
    shards = [torch.zeros(100, 33, device="cuda") for _ in range(3)]
    reshard(shards, 2, out_class_axis=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = reshard(shards, 2, out_class_axis=1)
    for shard in shards:
        shard.normal_()
    graph.replay()
    assert torch.equal(torch.cat(result, 1).T, torch.cat(shards))


def launched_by(function):
    function()  # The first launch of a kernel loads it.
    if standin.IS_ACTIVE:
        with standin.launches() as launches:
            function()
        return [each.name for each in launches]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]


# 16 shards go to 12 in 24 runs if every fourth boundary is shared, and in 27 if none is.
@pytest.mark.profiler
@pytest.mark.parametrize(("classes", "runs", "launches"), [(96, 24, 1), (100, 27, 2)])
def test_a_whole_reshard_is_one_launch_for_each_26_runs(classes, runs, launches):
    boundaries = {
        *accumulate([classes] * 16),
        *accumulate(Partition.balanced(16 * classes, 12).sizes),
    }
    assert len(boundaries) == runs
    shards = [torch.randn(classes, 64, device="cuda") for _ in range(16)]
    shards[3] = shards[3].T.contiguous().T
    launched = launched_by(lambda: reshard(shards, 12, dtype=torch.float16))
    # The profiler names the kernel, and the stand-in its argument.
    assert ["MoveGrid" in name or "move_kernel" in name for name in launched] == [True] * launches


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=pytest.mark.two_gpus)])
def test_shards_move_between_devices(other):
    whole = torch.randn(300, 100_003)
    places = ["cuda:0", other, other]
    shards = [x.to(d) for x, d in zip(whole.tensor_split(3, 1), places, strict=True)]
    result = reshard(
        shards, 2, class_axis=1, out_class_axis=0, dtype="float16", device=[other, "cuda:0"]
    )
    assert [str(x.device) for x in result] == [other, "cuda:0"]
    assert torch.equal(torch.cat([x.cpu() for x in result]), whole.T.half())
    assert torch.cuda.current_device() == 0


def test_mixed_devices_are_refused_unless_the_destination_is_given():
    host, device = torch.ones(4, 3), torch.ones(4, 3, device="cuda")
    with pytest.raises(PyshardError, match=r"shard 1 is on cpu.*device= or out="):
        reshard([device, host], 2)
    with pytest.raises(PyshardError, match="piece 1 is on cuda:0"):
        sliced_concat([(host, 0, 1), (device, 0, 1)])
    with pytest.raises(PyshardError, match="out is on cpu"):
        sliced_concat([(device, 0, 4)], out=host)
    pinned = torch.zeros(8, 3).pin_memory()
    assert reshard([device, host], 1, out=[pinned])[0].all()
