import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pyshard import PyshardError
from pyshard.models import (
    ModuleConfig,
    config,
    create_module,
    dump_config,
    get_class,
    get_module,
    load_config,
    strict_update,
)


@pytest.fixture
def load(tmp_path):
    def load(text, suffix="yaml"):
        path = tmp_path / f"run.{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path)

    return load


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("-5E3", -5000.0),
        ("1.e2", 100.0),
        (".5", 0.5),
        ("-.inf", -math.inf),
        ("010", 10),
        ("09", 9),
        ("0x1f", 31),
        ("1_000_000", 1_000_000),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("'1e-4'", "1e-4"),
        ("1e", "1e"),
        ("1.2.3", "1.2.3"),
        ("no", False),
    ],
)
def test_a_scalar_means_what_its_writer_meant(load, text, value):
    found = load(f"a: {text}")["a"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("suffix", "text"),
    [("yaml", "a: |\n  é\n  x\nb: 1e-4\n"), ("JSON", '{\n"a": "é\\nx\\n",\n"b": 1e-4}\n')],
)
def test_a_bom_and_windows_line_ends_change_nothing(load, suffix, text):
    assert load("\ufeff" + text.replace("\n", "\r\n"), suffix) == {"a": "é\nx\n", "b": 1e-4}


def test_a_merged_key_may_be_overridden(load):
    config = load("a: &a {x: 1, y: 2}\nb: &b {<<: *a, y: 3}\nc: {<<: *b}")
    assert config["b"] == config["c"] == {"x": 1, "y": 3}
    config = load("a: [[&b {<<: {y: 2}, y: 3}]]\nc: {<<: *b}")  # It is merged before it is built.
    assert config == {"a": [[{"y": 3}]], "c": {"y": 3}}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", "", "line 1: .* found nothing"),
        ("yaml", "# later\n", "line 1: .* found nothing"),
        ("yaml", "- a", "line 1: .* found a list"),
        ("yaml", "a: 1\nb:\n  c: 1\n  'c': 2", "line 4: the key 'c' is given twice"),
        ("yaml", "a: {<<: {1: x,\n 01: y}}", "line 2: the key 1 is given twice"),
        ("yaml", "a: 1\nb: [1, 2\nc: 3", "line 3: .* from line 2"),
        ("yaml", "a:\n\tb: 1", "line 2"),
        ("yaml", "a: 1\n---\nb: 2", "line 2: .*another document"),
        ("yaml", "a: 1\nb: !!python/object/apply:os.getcwd []", "line 2: .*constructor"),
        ("yaml", "a: 1\nb: !!int many", "not valid: .*'many'"),
        ("yaml", "a: !!bool maybe", "not valid: 'maybe'"),
        ("yaml", "a: !!timestamp noon", "not valid"),
        ("yaml", "a: 1\nb: \0", "character #x0000"),
        ("yaml", "a: 1\n[b]: 2", "line 2: .*unhashable key"),
        ("yaml", b"a: 1\nb: caf\xe9", "line 2: it is not UTF-8"),
        ("yaml", "a: &a [*a]", "line 1: .* limit of 1,000,000 values"),
        ("yaml", "a: *b", "line 1: .*undefined alias"),
        pytest.param("yaml", LAUGHS, "line 18: .* limit of 1,000,000 values", id="laughs"),
        pytest.param("yaml", "a:\n " + "[" * 64 + "]" * 64, "line 2: .* 64 levels", id="65"),
        pytest.param("yaml", "a:\n " + "[" * 500_000, "line 2", id="deep"),
        pytest.param("json", "[" * 500_000, "nested beyond", id="deep"),
        ("yaml", 'a: 1\nb: "\\UFFFFFFFF"', "line 2: .*escape"),
        pytest.param("yaml", "a: !!float " + "1:" * 400 + "1", "not valid", id="base"),
        ("json", "", "line 1"),
        ("json", '{"a": 1,\n}', "line [12]"),
        ("json", '{"a": {"a": "}"},\n"\\u0061": 2}', "the key 'a' is given twice"),
    ],
)
def test_an_error_names_the_file_and_the_problem(load, suffix, text, message):
    with pytest.raises(PyshardError, match=f"run.{suffix}.*{message}"):
        load(text, suffix)


def test_too_many_values_are_refused_before_any_is_built(load, monkeypatch):
    monkeypatch.setattr(config, "MAX_VALUES", 6)  # With the mapping, its key and the list.
    assert load("a: [1, [], x]") == {"a": [1, [], "x"]}
    monkeypatch.delattr(yaml, "load")
    with pytest.raises(PyshardError, match="line 1: it is beyond the limit of 6 values"):
        load("a: [1, [], x, y]")


def test_a_missing_file_and_an_unknown_suffix_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        load_config(tmp_path / "absent.yaml")
    with pytest.raises(ValueError, match=r"must end in \.yaml"):
        load_config(tmp_path / "config.py")


TEXT = st.text() | st.sampled_from(["1e-4", "010", "09", "1:30", "no", "~", "<<", "=", "0o7"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | TEXT
VALUES = st.recursive(SCALARS, lambda x: st.lists(x) | st.dictionaries(TEXT, x), max_leaves=8)


@pytest.mark.parametrize("suffix", ["yaml", "json"])
@settings(max_examples=40)
@given(config=st.dictionaries(TEXT, VALUES, max_size=4))
def test_what_is_dumped_loads_the_same(tmp_path, suffix, config):
    dump_config(config, path := tmp_path / f"run.{suffix}")
    assert repr(load_config(path)) == repr(config)
    assert (json.loads if suffix == "json" else yaml.safe_load)(path.read_bytes()) == config


def test_module_configs_paths_and_numpy_numbers_are_dumped_as_plain_values(tmp_path):
    backbone = ModuleConfig("torch.nn.PReLU", {"num_parameters": np.int64(3)}, freeze=True)
    dump_config({"backbone": backbone, "size": (1, 2), "out": Path("a/b")}, tmp_path / "run.yaml")
    config = load_config(tmp_path / "run.yaml")
    assert (config["size"], config["out"]) == ([1, 2], "a/b")
    assert create_module(config["backbone"]).weight.shape == (3,)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"a": [object()]}, r"config.a\[0\] is a object"),
        ({"a": {1: 2}}, "the key 1"),
        ({"a": math.nan}, "JSON cannot hold"),
    ],
)
def test_a_refused_dump_leaves_the_old_file(tmp_path, config, message):
    dump_config({"a": 1}, path := tmp_path / "run.json")
    with pytest.raises(PyshardError, match=message):
        dump_config(config, path)
    assert (load_config(path), os.listdir(tmp_path)) == ({"a": 1}, ["run.json"])


def test_strict_update_replaces_top_level_values_in_a_deep_copy():
    defaults, overrides = {"a": {"x": 1}, "b": [1], "momentum": 0}, {"a": {"y": []}, "momentun": 1}
    with pytest.raises(ValueError, match=r"'momentun'.*Did you mean 'momentum'.*allow_unknown"):
        strict_update(defaults, overrides)
    merged = strict_update(defaults, overrides, allow_unknown=True)
    assert merged == {"a": {"y": []}, "b": [1], "momentum": 0, "momentun": 1}
    merged["b"].append(2)
    merged["a"]["y"].append(2)
    assert (defaults["b"], overrides["a"]) == ([1], {"y": []})


def test_dotted_names_resolve():
    assert get_class("torch.nn.Linear") is torch.nn.Linear
    assert get_class("pyshard.models.ModuleRegistry.current").__name__ == "current"
    assert get_module("xml.dom.minidom").__name__ == "xml.dom.minidom"


@pytest.mark.parametrize(
    ("get", "name", "message"),
    [
        (get_class, "torch.nn.Linaer", "torch.nn has no 'Linaer'. Did you mean 'Linear'"),
        (get_class, "no_such_package.Net", "no module 'no_such_package'.*PYTHONPATH"),
        (get_class, "needy.Net", "Importing needy failed: No module named 'its_dependency'"),
        (get_class, "torch.nn", "is a module, not a class"),
        (get_class, "torch..nn", "not a dotted name"),
        (get_module, "torch.nn.Linear", "not a module"),
    ],
)
def test_a_bad_name_is_explained(tmp_path, monkeypatch, get, name, message):
    (tmp_path / "needy.py").write_text("import its_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PyshardError, match=message):
        get(name)
