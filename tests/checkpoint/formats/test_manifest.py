"""No change to a manifest gives other values in silence."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_equal

from pyshard import PyshardError, convert, open_checkpoint, verify
from tests.checkpoint.cases import DATA, all_but_the_classes, tensors

RELEASED = DATA / "pyshard-v1"


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def swap_shards(manifest):
    shards = next(iter(manifest["heads"].values()))["shards"]
    shards[0], shards[1] = shards[1], shards[0]


def swap_heads(manifest):
    heads = manifest["heads"]
    heads["faces"], heads["extra"] = heads["extra"], heads["faces"]


@pytest.fixture
def ours(tmp_path):
    convert(RELEASED / "tface_two_heads", tmp_path / "ours")
    return tmp_path / "ours"


def test_every_flipped_bit_is_noticed_or_changes_no_value(tmp_path):
    np.savez(tmp_path / "w.npz", weight=np.ones((4, 2), np.float32))
    convert(tmp_path / "w.npz", tmp_path / "ours", format="pyshard", world_size=1)
    file = tmp_path / "ours" / "manifest.json"
    whole = file.read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 7
        file.write_bytes(damaged)
        if verify(file.parent).ok:
            assert json.loads(damaged) == json.loads(whole)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (swap_shards, "fails its CRC-32"),
        (lambda manifest: manifest["provenance"].clear(), "fails its CRC-32"),
        (lambda manifest: manifest.pop("crc32"), "checksum has been removed"),
    ],
)
def test_an_edited_manifest_is_refused(ours, change, cause):
    edit(ours, change)
    assert cause in verify(ours).problems[0]


def test_a_manifest_may_be_laid_out_again(ours):
    def values():
        checkpoint = open_checkpoint(ours, head="faces")
        return checkpoint.heads, tensors(checkpoint), all_but_the_classes(checkpoint)

    before = values()
    manifest = json.loads((ours / "manifest.json").read_text())
    text = json.dumps(manifest, indent=4, sort_keys=True).replace("\n", "\r\n")
    (ours / "manifest.json").write_bytes(text.encode("utf-8-sig"))
    assert_equal(values(), before)
    assert str(verify(ours)) == "OK"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("torch_v2_adamw", swap_shards, "in the place of head0-00000"),
        ("tface_two_heads", swap_heads, "in the place of head0-00000"),
        ("tface_two_heads", lambda manifest: manifest["heads"].pop("extra"), "other heads"),
        ("training", lambda manifest: manifest.update(heads={}), "other heads"),
        ("training", lambda manifest: manifest.update(origin="qyshard"), "called 'qyshard'"),
        ("training", lambda manifest: manifest.update(origin="dcp"), "not from the origin"),
        ("training", lambda manifest: manifest.update(framework="torcj"), "no 'torcj' trainer"),
        ("training", lambda manifest: manifest["roles"].update(model="net"), "a role names"),
        ("training", lambda manifest: manifest["roles"].pop("model"), "its roles"),
    ],
)
def test_a_released_manifest_is_checked_against_its_files(tmp_path, name, change, cause):
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    report = verify(folder)
    assert report.ok
    assert "from before manifests had a checksum" in report.notes[0]
    edit(folder, change)
    with pytest.raises(PyshardError, match=rf"manifest\.json.*{cause}"):
        open_checkpoint(folder)
