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
        "--new-centres centres.npy --label-map new/labels.txt"
    )
    assert status == 0
    assert "103 classes became 4: 2 kept, 99 dropped, 2 joined into 1, 1 added" in out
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
    "enumerated": ("", "{row}. {name}"),
    "colon": ("", "{name}: {index}"),
    "all quoted": ("", '"{name}","{index}",""'),
    "empty columns": ("", ";{name};;"),
    "coloured": ("", "\x1b[01;34m{name}\x1b[0m"),
    "float index": ("", "{name};{index}.0"),
    "formula": ("", '="{name}"'),
    "declared": ("sep=; / ", "{name};{index}"),
    "declared alone": ('"sep=,", / ', '"{name}"'),
    "header": ("Name / ", "{name}"),
    "title and header": ("Our staff / in May /  / class_id;identity / ", "{index};{name}"),
    "title and index": ("Staff list / ", "{name} {index}"),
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
    classes, errors = remap(BY_NAME, old=old, new=new)
    assert classes == [2, None, 3, 0, 1]
    assert errors == "" or (which == "new" and "is taken as a header" in errors)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("007 / 7 / a / A", "A / 7 / 007 / a", [3, 1, 0, 2]),
        ("007 / 7 / a / A", "7 / a / b", [1, 2, None]),
        ("007 / b / c / d", "007 / 7", [0, None]),
        ("p 0 / p 1 / p 2 / p 3", "p 9 / p 1 / p 0", [None, 1, 0]),
        ("name 1 / name 2 / name 3 / name 4", "name 7 / name 1", [None, 0]),
        ("ash 1 / elm 2 / fir 3 / oak 4", "oak 4 / elm 2", [3, 1]),
        ("ash 1 / elm 2 / fir 3 / oak 4", "bay 9 / ash 1 / elm 2", [None, 0, 1]),
        ('"a 1" / "b 2" / "c 3" / "d 4"', '"b 2" / "a 1"', [1, 0]),
        ("a / b / c / d", "new / a", [None, 0]),
        ("a / b / name / d", "name / a", [2, 0]),
        ("m.01_7f / 1 23 / 12-3 / d", "d / m.017_f / 12 3 / 3-12", [3, None, None, None]),
        ("2021-03-04 / b / c / d", "b / 2021-04-03", [1, None]),
        ("A B / A\xa0B / c / d", "A\xa0B / A B", [1, 0]),
        # Spaces that look the same.
        ("A B / C D / e / f", "C  D / A\xa0B / \u200be\u200e", [1, 0, 2]),
        # An index says where a name belongs.
        ("elm 1 / oak 3 / ash 0 / fir 2", "oak / ash", [3, 0]),
        ("ash / elm / fir / oak", "ash,2 / bay,0 / elm,1", [None, 1, 0]),
        # Both columns are numbers.
        ("045 0 / 099 1 / 100 2 / 3 3", "3 0 / 100 1 / 045 2", [3, 2, 0]),
        ("01 0 / 02 1 / 03 2 / 04 3", "04 0 / 01 1 / 02 2 / 03 3", [3, 0, 1, 2]),
        ("0 0 / 1 1 / 2 2 / 3 3", "0 2 / 1 0 / 2 1", [2, 0, 1]),
    ],
)
def test_names_mean_what_they_say(remap, old, new, expected):
    assert remap(BY_NAME, old=old, new=new) == (expected, "")


@pytest.mark.parametrize(
    ("name", "changed", "cause"),
    [
        ("0000045", "45", "leading zeros"),
        ("000", "0", "leading zeros"),
        ("0045", "'0045", "same number"),
        ("45", "45.0", "same number"),
        ("1.10", "1,1", "same number"),
        ("1000001", "1,000,001", "same number"),
        ("123456789012", "1.23E+11", "rounded"),
        ("123456789012", "1,23457E+11", "rounded"),
        ("12E3", "1.20E+04", "rounded"),
        ("1234567890123456789", "1234567890123450000", "rounded"),
        ("1-2", "02-Jan", "date"),
        ("3-4", "3/4/2026", "date"),
        ("SEPT2", "2-Sep", "date"),
        ("2021-03-04", "04.03.2021", "date"),
        ("2021-03-04", "2021-03-04 00:00:00", "date"),
        ("2021-03-04", "44259", "count of days"),
        ("-xY3", "#NAME?", "formula"),
        ("Anna Berg", "ANNA\xa0BERG", "letter case"),
        ("Anna Berg", "AnnaBerg", "spaces"),
        ("Zoë O'Neil", "Zoe O\u2019Neil", "accents"),
        ("Anna_Berg", "Anna Berg", "underscores"),
        ("Müller", "MÃ¼ller", "wrong encoding"),
        ("Müller", "M?ller", "wrong encoding"),
        ("n002", "./n002/", "slashes"),
    ],
)
@pytest.mark.parametrize("which", ["old", "new"])
def test_a_changed_name_is_refused_until_it_is_joined(remap, name, changed, cause, which):
    old, new = (changed, name) if which == "old" else (name, changed)
    lists = {"old": f"a / b / {old} / d", "new": f"d / {new} / a"}
    classes, errors = remap(BY_NAME, **lists)
    assert classes is None
    assert all(part in errors for part in (cause, "(old, line 3)", "(new, line 2)", "--join"))
    assert remap(f"{BY_NAME} --join join", join=f"{old}\t{new}") == ([3, 2, 0], "")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a 0 / b 1 / c 2 / d 3", "a 0 / c 1 / d 5", "'c 2' (old, line 3) loses its trained"),
        ("a,9 / b,8 / c,7 / d,5", "a,9 / b,8 / c,6", "another column"),
        ("a,0,m / b,1,f / c,2,m / d,3,f", "a,0,m / c,1,m", "another column"),
        ("a / b / c / d", '[ /  "a", /  "b" / ]', "line 4: ']' does not look like a name"),
        ("a\tx / b\tx / c\tx / d\tx", "a\tx / b\ty", "another column"),
        ("a 0 / b 1 / c 2 / d 3", "b 1 / a 0", "line 1: 'b 1' is class 0 by its place, but 1 by"),
        ("b 1 / a 0 / c 2 / d 3", "c 2 / a 0", "old, line 1: 'b 1' is class 0 by its place"),
        ("a 0 / b 1 / c 2 / d 3", "Wer Nr / b 0 / a 1", "line 1: 'Wer Nr' has no index"),
        ("a / b / c / d", "Exported on Monday / a / b", "line 1: 'Exported on Monday' looks like"),
        ("a / b / c / d", "Our staff /  / a / b / c", "line 1: 'Our staff' looks like a title"),
        ("a / b / c / d", "a / sep=, / b", "line 2: 'sep=' does not look like a name"),
        ("Staff / a / b / c / d", "a", "If 'Staff' on line 1 is a title"),
        ("name 1 / name 2 / name 3 / name 4 / name 5", "name 2", "5 entries"),
        ("a / b / 1.2E+11 / 1.2E+11", "a", "repeats '1.2E+11' from line 3. A spreadsheet"),
        ("1 0 / 2 1 / 3 2 / 4 3", "1 3 / 2 0", "either column of '4 3' could be the index"),
        ("a / b / c / d", "", "new lists no name"),
        ("", "a", "old has 0 entries"),
        ("a / b / c / d", "x / y", "They begin with 'x' and 'a'"),
    ],
)
def test_an_ambiguous_list_is_refused_with_its_cause(remap, old, new, message):
    classes, errors = remap(BY_NAME, old=old, new=new)
    assert classes is None
    assert message in errors


@pytest.mark.parametrize(
    ("old", "new", "expected", "message"),
    [
        ("a / b / c / d", "Anna Berg / a", [None, 0], "line 1: 'Anna Berg' becomes class 0"),
        ("a / b / c / d", "a / Total: 1", [0, None], "line 2: 'Total: 1' becomes the last"),
        ("045 / 046 / 047 / 048", "0 / 045", [None, 0], "line 1: '0' becomes class 0"),
        ("a / b / c / d", "a / b / c 2 / d 3", [0, 1, None, None], "'c' (old, line 3) loses"),
        ("name / b / c / d", "b", [1], "'name' is taken as the name of class 0"),
        ("a 11 / b 8 / c 5 / d 7", "b 8 / a 13", [1, None], "'a 11' (old, line 1) loses"),
    ],
)
def test_a_doubtful_name_is_kept_with_a_warning(remap, old, new, expected, message):
    classes, errors = remap(BY_NAME, old=old, new=new)
    assert classes == expected
    assert message in errors


JOINED = {"old": "Berg, A / b;c / d e / f", "new": "f / x / y"}


@pytest.mark.parametrize(
    "join",
    [
        "Berg, A;x / d e;y",
        '"Berg, A",x / d\xa0e, y,,',
        '"Berg, A" x / "d e"  y',
        "sep=| / Berg, A|x / d e|y",
        "Duplicates /  / old name\tnew name / Berg, A\tx / d e\ty",
    ],
)
def test_a_join_list_has_one_delimiter(remap, join):
    assert remap(f"{BY_NAME} --join join", join=join, **JOINED) == ([3, 0, 2], "")


@pytest.mark.parametrize(
    ("join", "message"),
    [
        ("b;c,x / f,f / d e;y", "line 3: 'd e;y' needs 2 columns"),
        ("f,f / D E,y", "line 2: 'D E' is not in old. It has 'd e'"),
        ("f,x / d e,f", "line 2: 'f' is itself joined"),
        ("new,old / f,f", "line 1: the header 'new,old' puts the new name first"),
        ("f,x,why", "but has 3. This file is split at commas"),
        ("f,x / f,y", "line 2, repeats 'f'"),
        pytest.param("f,x / " + "a" * 140_000 + ",x", "line 2, has 140,002 char", id="long"),
    ],
)
def test_a_wrong_join_is_refused_by_line(remap, join, message):
    classes, errors = remap(f"{BY_NAME} --join join", join=join, **JOINED)
    assert classes is None
    assert message in errors


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("--keep", 'sep=, / Classes to keep /  / index, / "3", / 01 / 2.0', [3, 1, 2]),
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
        ("--keep", "ash / 1", "If it is a title, remove it"),
        ("--keep", "class / NaN / 1", "line 2: 'NaN'"),
        ("--keep", "ash 0 / elm 1", "no other column"),
        ("--mapping", "-1 / -1 / -1 / -1", "list has -1 on every line"),
        ("--mapping", "0 / 1 / 2 / 1.000", "no separator between thousands"),
        ("--mapping", "0 / 1 / 2 / 1.23E+05", "A spreadsheet has rounded it"),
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
        file.truncate(1 << 30)
    assert "the limit for this list" in remap("--keep list")[1]
