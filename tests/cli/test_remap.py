"""The remap command, and the lists that it reads."""

import numpy as np
import pytest
from numpy.testing import assert_equal

from pyshard import convert, open_checkpoint
from tests.checkpoint.cases import tensors

NAMES = [f"person {i}" for i in range(102)] + ["Zoë, Jr."]
STYLES = {
    "plain": lambda names: "\n".join(names).encode(),
    "windows": lambda names: ("\r\n\r\n".join(f" {n}\t" for n in names) + "\r\n").encode(
        "utf-8-sig"
    ),
    "spreadsheet": lambda names: "".join(f'"{n}",\r,\r' for n in names).encode("utf-16"),
    "macos": lambda names: "\n".join(names).replace("ë", "e\u0308").encode(),
}


@pytest.mark.parametrize("style", STYLES)
def test_remap_by_names_however_they_were_typed(run, cases, tmp_path, style):
    (tmp_path / "old.txt").write_bytes(STYLES[style](NAMES))
    (tmp_path / "new.txt").write_text("Zoë, Jr.\nnewcomer\nperson 5\nperson 2\n")
    (tmp_path / "same.csv").write_text("person 9, person 2\n")
    np.save("centres.npy", np.ones((1, 8)))
    status, out, _ = run(
        "remap {torch_v2_sgd} new --old-names old.txt --new-names new.txt --join same.csv "
        "--new-centres centres.npy --label-map new/labels.txt --different-people"
    )
    assert status == 0
    assert "103 classes became 4: 2 kept, 99 dropped, 2 joined into 1, 1 added" in out
    assert "The first added name is 'newcomer'" in out
    weight = cases["torch_v2_sgd"].expected["weight"]
    assert_equal(tensors("new")["weight"][:3], [weight[102], np.ones(8), weight[5]])
    assert np.loadtxt("new/labels.txt")[[0, 2, 5, 9, 102]].tolist() == [-1, 3, 2, 3, 0]


def test_remap_by_index(run, cases, tmp_path):
    weight = cases["torch_v2_sgd"].expected["weight"]
    (tmp_path / "list").write_text("9\n3\n7\n1\n")
    run("remap {torch_v2_sgd} kept --keep list --label-map labels")
    run("remap {torch_v2_sgd} mapped --mapping labels --append 2")
    run("remap {torch_v2_sgd} dropped --drop list")
    assert_equal(tensors("kept")["weight"], weight[[9, 3, 7, 1]])
    assert_equal(tensors("mapped")["weight"][:-2], weight[[9, 3, 7, 1]])
    assert_equal(tensors("dropped")["weight"], np.delete(weight, [9, 3, 7, 1], 0))


@pytest.mark.parametrize(
    ("option", "data", "message"),
    [
        ("--new-names list --old-names", b"a\n\nb\n a \n", "line 4, repeats 'a' from line 1"),
        ("--new-names list --old-names", b"a\nb\n", "2 entries, but the checkpoint has 103"),
        ("--new-names list --old-names", b"a\nZo\xeb\n", "line 2, is not UTF-8"),
        ("--keep", b"1\n103\n", "line 2: '103' is not an integer from 0 to 102"),
        ("--drop", b"1\n01\n", "line 2, repeats '1'"),
    ],
)
def test_a_wrong_list_is_refused_by_line(run, tmp_path, option, data, message):
    (tmp_path / "list").write_bytes(data)
    status, _, errors = run(f"remap {{torch_v2_sgd}} new {option} list")
    assert status == 1
    assert message in errors
    assert not (tmp_path / "new").exists()


CENTRES = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
BY_NAME = "--old-names old --new-names new"


@pytest.fixture
def remap(run, tmp_path):
    """Remaps four classes quietly, with lists whose lines are split by " / ".

    Gives the old class that each new one has the centre of, None if refused, and the messages.
    """
    np.save("centres.npy", CENTRES)
    convert(open_checkpoint(["centres.npy"], class_axis=0), "four", format="pyshard", world_size=2)

    def remap(options, **lists):
        for name, text in lists.items():
            (tmp_path / name).write_text(text.replace(" / ", "\n"), "utf-8")
        status, _, errors = run(f"remap four out --quiet {options}")
        if status != 0:
            assert (status, (tmp_path / "out").exists()) == (1, False)
            return None, errors
        old = {row.tobytes(): index for index, row in enumerate(CENTRES)}
        return [old.get(row.tobytes()) for row in tensors("out")["weight"]], errors

    return remap


OLD = ["ash", "Berg, Anna", "0042", "Apollo 11"]
NEW = ["0042", "bay", "Apollo 11", "ash", "Berg, Anna"]
LAYOUTS = {
    "name index": ("", "{name} {index}"),
    "index name": ("", "{index} {name}"),
    "from 1": ("", "{name}\t{row}"),
    "aligned": ("", "{row:4}   {name}"),
    "padded index": ("", "{index:03}\t{name}"),
    "bars": ("", "{row} | {name}"),
    "all quoted": ("", '"{name}","{index}",""'),
    "empty columns": ("", ";{name};;"),
    "float index": ("", "{name};{index}.0"),
    "declared": ("sep=; / ", "{name};{index}"),
    "declared alone": ('"sep=,", / ', '"{name}"'),
    "header": ("Name / ", "{name}"),
    "title and header": ("Our staff / in May /  / class_id;identity / ", "{index};{name}"),
    "two headers": ("Identities / in May / Full Name / ", "{name}"),
    "ruled header": ("Name / ---- / ", "{name}"),
    "declared colon": ("sep=: / ", "{name}: {index}"),
    "comment": ("# made by hand / ", "{name}"),
    "pandas": (",name / ", '{index},"{name}"'),
}


def laid_out(names, layout):
    top, line = LAYOUTS.get(layout, ("", "{name}"))
    return top + " / ".join(line.format(name=n, index=i, row=i + 1) for i, n in enumerate(names))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["old", "new", "old new"])
def test_a_layout_gives_the_clean_lists_result(remap, layout, which):
    old = laid_out(OLD, layout if "old" in which else None)
    new = laid_out(NEW, layout if "new" in which else None)
    assert remap(BY_NAME, old=old, new=new) == ([2, None, 3, 0, 1], "")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("007 / 7 / a / A", "A / 7 / 007 / a", [3, 1, 0, 2]),
        ("p 0 / p 1 / p 2 / p 3", "p 1 / p 0", [1, 0]),
        ("name 1 / name 2 / name 3 / name 4", "name 4 / name 1", [3, 0]),
        ('"a 1" / "b 2" / "c 3" / "d 4"', '"b 2" / "a 1"', [1, 0]),
        ("Ann Berg / Tom Lee / Al Wu / Bo Li", "Bo Li / Ann Berg", [3, 0]),
        ("a / b / c / d", "name / bay / a / b / c / d", [None, 0, 1, 2, 3]),
        ("A B / A\xa0B / c / d", "A\xa0B / A B", [1, 0]),
        # Case and spaces are folded where that leaves one name in each list.
        ("A B / C D / e / Straße", "c  d / A\xa0B / \u200be\u200e / STRASSE", [1, 0, 2, 3]),
        # An index says where a name belongs.
        ("elm 1 / oak 3 / ash 0 / fir 2", "oak / ash", [3, 0]),
        ("ash / elm / fir / oak", "ash,3 / oak,1 / elm,2", [3, 1, 0]),
        ("045 0 / 099 1 / 100 2 / 3 3", "3 0 / 100 1 / 045 2", [3, 2, 0]),
        ("a,0 / name,1 / c,2 / d,3", "name,0 / a,1", [1, 0]),
    ],
)
def test_names_mean_what_they_say(remap, old, new, expected):
    assert remap(BY_NAME, old=old, new=new) == (expected, "")


@pytest.mark.parametrize(
    ("name", "changed"),
    [("0000045", "45"), ("1-2", "02-Jan"), ("Müller", "M?ller"), ("Anna_Berg", "Robert")],
)
def test_a_dropped_and_an_added_name_are_refused_until_they_are_joined(remap, name, changed):
    lists = {"old": f"a / b / {name} / d", "new": f"d / {changed} / a / b"}
    classes, errors = remap(BY_NAME, **lists)
    assert classes is None
    assert f"Dropped from old: {name!r}. Added in new: {changed!r}." in errors
    assert "--join" in errors
    assert "--different-people" in errors
    assert remap(f"{BY_NAME} --join join", join=f"{name}\t{changed}") == ([3, 2, 0, 1], "")


ABCD = "a / b / c / d"


@pytest.mark.parametrize(
    ("old", "new", "message", "options", "expected"),
    [
        (ABCD, "b / x", "Dropped from old: 'a', 'c', 'd'.", "--different-people", [1, None]),
        ("ann / ANN / c / d", "c / d / ann / Ann", "'Ann'", "--different-people", [2, 3, 0, None]),
        ("ann / b / c / d", "b / Ann / ANN", "'ANN'", "--different-people", [1, None, None]),
        (ABCD, "Staff / b / a", "line 1: 'Staff' is not in old", "--skip-lines 1", [1, 0]),
        (ABCD, " / Staff / May / b", "Pass --skip-lines 2", "--skip-lines 3", [1]),
        (ABCD, "Staff / b,0 / a,1", "may be a title", "--skip-lines 1", [1, 0]),
        (ABCD, f"x / {ABCD}", "or 0 for an identity", "--skip-lines 0", [None, 0, 1, 2, 3]),
        (f"Staff / {ABCD}", "Staff / c", "old has 5 entries", "--skip-lines 1", [2]),
        (f"Staff / {ABCD}", "c", "a second --skip-lines", "--skip-lines 1 --skip-lines 0", [2]),
        (f"name / {ABCD}", "Staff / c", "may be a title", "--skip-lines 1", [2]),
        (ABCD, "9,d / 7,b", "Pass --column 1 for '9', 2 for 'd'", "--column 2", [3, 1]),
        (ABCD, "d,1,m / b,0,", "Pass --column", "--column 1", [1, 3]),
        (ABCD, "d 9 / b 7", "is not in old", "--column 1", [3, 1]),
        ("a;x / b;y / c;z / d;w", "q,c / r,a", "old has several", "--column 1 --column 2", [2, 0]),
        ("A, a / B, b / C, c / D, d", "D, d / A, a", "or 0 for whole lines", "--column 0", [3, 0]),
        ("a 1 / b 2 / c 3 / d 4", "d 4 / b 2", "is not in old", "--column 0", [3, 1]),
        ("1 0 / 2 1 / 3 2 / 4 3", "4 / 1", "could be the names", "--column 1", [3, 0]),
    ],
)
def test_an_ambiguous_list_is_refused_until_an_option_decides(
    remap, old, new, message, options, expected
):
    classes, errors = remap(BY_NAME, old=old, new=new)
    assert classes is None
    assert message in errors
    assert options.split()[0] in errors or message == "is not in old"
    assert remap(f"{BY_NAME} {options}") == (expected, "")


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        (ABCD, '[ /  "a", /  "b" / ]', "", "line 4: ']' has no name"),
        ("a => 0 / b => 1 / ===== / start => 0", "a", "", "line 3: '=====' has no name"),
        (ABCD, "name,id / a,0 / b / c,2", "", "line 3: 'b' has 1 cells when split at ','"),
        (ABCD, "a,0 / ,1", "", "line 2: ',1' has no name"),
        (ABCD, "a,x;0 / b,y;1", "", "Both ',' and ';' split every row of new alike"),
        (ABCD, "a,0,1 / b,1,0", "", "Columns 2, 3 of new each number the classes"),
        (ABCD, "a,0 / b,1", "--column 3", "new has no column 3"),
        (ABCD, "a / b", "--skip-lines 1", "line 1: 'a' would be skipped"),
        (ABCD, "a 0 / b 1", "--skip-lines 1", "line 1: 'a 0' would be skipped"),
        (ABCD, "a / label / b", "", "line 1: 'a' would be skipped"),
        ("name / b / c / d", "b", "--skip-lines 0", "If 'name' is a name, add a column"),
        (ABCD, "", "", "new lists no name"),
        ("", "a", "", "old has 0 entries"),
        (ABCD, "x / y", "--skip-lines 0 --different-people", "They begin with 'x' and 'a'"),
        (ABCD, "a / \x1b[31mb", "", r"Added in new: '\x1b[31mb'"),
    ],
)
def test_a_wrong_list_of_names_is_refused_with_its_cause(remap, old, new, options, message):
    classes, errors = remap(f"{BY_NAME} {options}", old=old, new=new)
    assert classes is None
    assert message in errors


@pytest.mark.parametrize(
    "options",
    [
        "--keep a --column 1",
        "--keep a --different-people",
        "--append 1 --skip-lines 1",
        "--keep a --skip-lines 1 --skip-lines 2",
    ],
)
def test_an_option_that_would_have_no_effect_is_wrong_usage(run, options):
    assert run(f"remap {{torch_v2_sgd}} new {options}")[0] == 2


JOINED = {"old": "Berg, A / b;c / d e / f", "new": "f / x / y"}
BY_JOIN = f"{BY_NAME} --join join --different-people"


@pytest.mark.parametrize(
    "join",
    [
        "Berg, A;x / d e;y",
        '"Berg, A",x / D\xa0E, Y,,',
        '"Berg, A" x / "d e"  y',
        "sep=| / Berg, A|x / d e|y",
        "Duplicates /  / old name\tnew name / Berg, A\tx / d e\ty",
    ],
)
def test_a_join_list_has_one_delimiter(remap, join):
    assert remap(BY_JOIN, join=join, **JOINED) == ([3, 0, 2], "")


@pytest.mark.parametrize(
    ("join", "message"),
    [
        ("b;c,x / f,f / d e;y", "line 3: 'd e;y' has 1 cells when split at ','"),
        ("f,f / d_e,y", "line 2: 'd_e' is not in old"),
        ("f,x / d e,f", "line 2: 'd e,f' names an identity that is itself joined"),
        ("new,old / f,f", "has the header 'new,old', but the old name must come first"),
        ("f,x,why", "needs 2 columns, an old and a new name, but has 3"),
        ('f,x / "d e,y / b;c,y', "line 2: '\"d e,y' has an unclosed quote"),
        ("f,x / f,y", "line 2, repeats 'f'"),
        pytest.param("f,x / " + "a" * 140_000 + ",x", "larger than field limit", id="long"),
    ],
)
def test_a_wrong_join_is_refused_by_line(remap, join, message):
    classes, errors = remap(BY_JOIN, join=join, **JOINED)
    assert classes is None
    assert message in errors


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("--keep", 'sep=, / Classes to keep /  / index, / "3", / 01 / 2.0', [3, 1, 2]),
        ("--skip-lines 2 --keep", "Staff / 2026 / 3", [3]),
        ("--drop", "# blurred / 0 / 2", [1, 3]),
        ("--mapping", "new class / 1 / \u22121 / 0 / -1.0", [2, 0]),
        ("--mapping", "1.000000e+00 / -1.000000e+00 / 0.000000e+00 / 2.000000e+00", [2, 0, 3]),
    ],
)
def test_a_list_of_numbers_gives_the_clean_lists_result(remap, option, text, expected):
    assert remap(f"{option} list", list=text) == (expected, "")


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("--keep", "", "list lists no class"),
        ("--keep", "sep=, / index", "list lists no class"),
        ("--drop", "0 / 1 / 2 / 3", "list lists every class"),
        ("--keep", "ash / 1", "If this is a title, pass --skip-lines 1"),
        ("--keep", "class / NaN / 1", "line 2: 'NaN'"),
        ("--keep", "3 / class / 1", "line 1: '3' stands above the header"),
        ("--keep", "ash 0 / elm 1", "no other column"),
        ("--mapping", "-1 / -1 / -1 / -1", "list has -1 on every line"),
        ("--mapping", "0 / 1 / 2 / 1.000", "line 4: '1.000' is not an integer"),
        ("--mapping", "0 / 1 / 2 / 1.23E+05", "with all its digits"),
        ("--mapping", "0 / 1 / 2 / 2147483647", "line 4: '2147483647' is not an integer from -1"),
        pytest.param("--mapping", "9" * 5000, "line 1: '9999", id="digits"),
        ("--append 2000000000 --keep", "0", "adds at most 50,000,000"),
        (f"--append {10**30} --keep", "0", "adds at most 50,000,000"),
    ],
)
def test_a_wrong_list_of_numbers_is_refused_with_its_cause(remap, option, text, message):
    classes, errors = remap(f"{option} list", list=text)
    assert classes is None
    assert message in errors


def test_an_empty_list_of_drops_changes_nothing_and_says_so(remap):
    classes, errors = remap("--drop list", list="\n")
    assert classes == [0, 1, 2, 3]
    assert "list lists no class" in errors


def test_a_file_too_large_for_a_list_is_not_read(remap):
    with open("list", "wb") as file:
        file.truncate(2 << 30)
    assert "the limit for a list is 1 GiB" in remap("--keep list")[1]
