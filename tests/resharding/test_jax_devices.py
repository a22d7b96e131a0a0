"""The path that JAX takes on a GPU, with the real JAX and its CPU devices in a GPU's place."""

import itertools
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pyshard import _C, PyshardError, rearrange_weight, reshard, sliced_concat
from pyshard.resharding.frameworks import jax_arrays
from tests.ranks import run_ranks
from tests.resharding.support import FLOAT_NAMES, assert_same_bits, hard_to_round

WHOLE = np.random.default_rng(0).standard_normal((23, 5, 3)).astype(np.float32)


@contextmanager
def as_on_a_gpu():
    with (
        mock.patch.object(jax_arrays, "_HOST_PLATFORM", "none"),
        mock.patch.object(_C, "move", side_effect=AssertionError("a kernel ran")),
    ):
        yield


@pytest.mark.parametrize(("axis", "out_axis"), [(0, 0), (0, 2), (1, 0), (2, 1)])
@pytest.mark.parametrize("count", [1, 25])
def test_every_layout_is_right(axis, out_axis, count):
    shards = [jnp.array(np.moveaxis(x, 0, axis)) for x in np.split(WHOLE, [9, 9])]
    with as_on_a_gpu():
        result = reshard(shards, count, class_axis=axis, out_class_axis=out_axis)
    for actual, expected in zip(result, np.array_split(WHOLE, count), strict=True):
        assert isinstance(actual, jax.Array)
        np.testing.assert_array_equal(actual, np.moveaxis(expected, 0, out_axis), strict=True)


def test_pieces_and_named_weights_work():
    x = jnp.array(WHOLE[..., 0])
    with as_on_a_gpu():
        picked = sliced_concat([(x, 10, 13), (x, 4, 4), (x, 0, 2)])
        named = rearrange_weight({"w@00000": x[:9].T, "w@00001": x[9:].T}, 2, 3)
    np.testing.assert_array_equal(picked, WHOLE[[10, 11, 12, 0, 1], :, 0])
    np.testing.assert_array_equal(np.hstack(list(named.values())), x.T)


def test_a_reshard_is_one_computation_that_is_traced_once():
    shards = [jnp.ones((n, 7)) for n in (3, 4, 5)]
    jitted = jax_arrays._jitted_assemble()
    jitted.clear_cache()
    with as_on_a_gpu(), mock.patch.object(jax_arrays, "_convert", wraps=jax_arrays._convert) as spy:
        reshard(shards, 2)
        reshard(shards, 2)
    assert [isinstance(call.args[0], jax.core.Tracer) for call in spy.call_args_list] == [True] * 2


def test_a_result_outlives_an_input_that_it_equals():
    source = jnp.array(WHOLE)
    with as_on_a_gpu():
        (result,) = reshard([source], 1)
    assert result.unsafe_buffer_pointer() != source.unsafe_buffer_pointer()
    source.delete()
    np.testing.assert_array_equal(result, WHOLE)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "complex64", "float8_e5m2", *FLOAT_NAMES[1:]]
)
def test_a_copy_keeps_every_bit(dtype):
    size = np.dtype(dtype).itemsize
    noise = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (4096, 4 * size))
    values = noise.astype(np.uint8).view(dtype)
    with as_on_a_gpu():
        result = reshard([jnp.array(x) for x in np.split(values, [9])], 2, out_class_axis=1)
    assert np.hstack(result).T.tobytes() == values.tobytes()


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOAT_NAMES, 2)))
def test_conversions_round_as_the_kernels_do(source, target):
    values = hard_to_round(source)
    # XLA's CPU backend flushes to zero what is subnormal in float32.
    with np.errstate(invalid="ignore"):
        magnitude = np.abs(values.astype(np.float64))
    values = values[~((magnitude > 0) & (magnitude < np.finfo(np.float32).tiny))]
    with jax.enable_x64(), as_on_a_gpu():
        (actual,) = reshard([jnp.array(values)], 1, dtype=target)
    assert_same_bits(np.asarray(actual), reshard([values], 1, dtype=target)[0])


def test_wrong_uses_are_refused():
    x, deleted = jnp.array(WHOLE), jnp.array(WHOLE)
    deleted.delete()
    with jax.enable_x64():
        wide = jnp.array(WHOLE, "float64")
    refusals = {
        "narrow the float64 result": lambda: reshard([x], 2, dtype="float64"),
        "narrow the float64 inputs": lambda: reshard([wide], 2, dtype="float16"),
        "immutable": lambda: reshard([x], 1, out=[x + 1]),
        "Mixed widths": lambda: reshard([x, x[:, :1]], 2),
        "Mixed dtypes": lambda: reshard([x, x.astype("float16")], 2),
        "does not fit its length": lambda: sliced_concat([(x, 20, 24)]),
        "deleted": lambda: reshard([deleted], 2),
        "not numeric": lambda: reshard([jax.random.split(jax.random.key(0), 4)], 2),
        "Cannot use shard 0": lambda: jax.jit(lambda traced: reshard([traced], 2))(x),
    }
    for message, call in refusals.items():
        with as_on_a_gpu(), pytest.raises(PyshardError, match=message):
            call()


def check_two_devices():
    jax.config.update("jax_num_cpu_devices", 2)
    first, second = jax.devices("cpu")
    committed = jax.device_put(WHOLE, second)
    with jax.default_device(second):
        uncommitted = jnp.array(WHOLE)
    elsewhere = jax.device_put(WHOLE, first)
    mesh = jax.sharding.Mesh(np.array([first, second]), "x")
    spread = jax.device_put(WHOLE, jax.NamedSharding(mesh, jax.sharding.PartitionSpec()))

    with as_on_a_gpu(), jax.transfer_guard("disallow_explicit"):
        for source in (committed, uncommitted):
            results = [*reshard([source], 25), sliced_concat([(source, 0, 0)])]
            assert all(result.devices() == {second} for result in results)
        with pytest.raises(PyshardError, match=r"shard 1 is on cpu:0.*Move them to one device"):
            reshard([committed, elsewhere], 2)
        with pytest.raises(PyshardError, match=r"several devices.*jax\.device_put"):
            reshard([spread], 2)
    assert reshard([committed, elsewhere], 2)[1].devices() == {second}  # The host is one device.


def test_results_stay_on_their_device_and_nothing_is_transferred():
    run_ranks(1, check_two_devices)
