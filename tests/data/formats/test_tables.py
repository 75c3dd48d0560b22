"""Tables that could be misread without a word."""

import unicodedata

import numpy as np
import pytest
from files import nifti, volume

from anyrank.data import DataError, load_images, load_volumes
from anyrank.data.formats.tables import Table


def nfd(text):
    return unicodedata.normalize("NFD", text)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return Table(tmp_path / "table.csv")

    return read


def column(cells, delimiter=","):
    return "".join(f'{name}{delimiter}"{cell}"\n' for name, cell in [("id", "y"), *enumerate(cells)])


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        (["1,234", "987", "5"], ","),
        (["1,234", "2,345", "3,456"], "\t"),
        (["1,234", "98.7", "5"], ";"),
        (["1.234", "987", "5"], ";"),
        (["1.234", "98,7", "5"], ","),
        (["1,234,567", "1,345,678", "1,456,789"], ","),
        (["1 234,5", "2 345,5", "987"], ";"),
    ],
)
def test_a_separator_of_thousands_is_refused(cells, delimiter, read):
    with pytest.raises(DataError, match=f"(?s)separator of thousands.*{cells[0]}"):
        read(column(cells, delimiter)).target("y")


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["1,234", "98,7", "5"], ",", [1.234, 98.7, 5]),
        (["1,234", "987", "5"], ";", [1.234, 987, 5]),
        (["1.234", "987", "\N{MINUS SIGN}5"], ",", [1.234, 987, -5]),
    ],
)
def test_a_decimal_mark_that_is_clear_is_read(cells, delimiter, expected, read):
    _, values = read(column(cells, delimiter)).target("y")
    assert values.tolist() == expected


def test_a_quantity_with_a_unit_does_not_become_classes(read):
    for cells in (["5%", "7.5%", "9%"], [f"{age} years" for age in range(20, 40)]):
        with pytest.raises(DataError, match="numbers with a unit"):
            read(column(cells)).target("y")
    target, _ = read(column(["1.5T", "3T", "7T"])).target("y")
    assert len(target.classes) == 3


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("later_note", ["fine", '"moved', '6"'])
def test_an_unclosed_quotation_mark_is_refused_with_its_line(delimiter, later_note, read):
    text = f'id|age|note\na|1|fine\nb|2|"tall\nc|3|{later_note}\nd|4|fine'
    with pytest.raises(DataError, match=r"Line 3 .* quotation mark"):
        read(text.replace("|", delimiter))


def test_a_quoted_note_may_have_several_lines(read):
    assert read('id,age,note\na,1,"moved,\nscanned again"\nb,2,6" tall\nc,3,"last"').ids == ["a", "b", "c"]


def test_units_and_totals_are_not_subjects(read):
    table = read("id,ill\n,(yes/no)\na,0\nb,1\nc,1\nTotal,2\n")
    assert table.ids == ["a", "b", "c"]
    assert table.target("ill")[0].classes == ("0", "1")


def test_a_label_in_two_unicode_forms_is_one_class(read, tmp_path):
    target, labels = read(column(["Zürich", nfd("zürich"), "Bern"])).target("y")
    assert (target.classes, labels.tolist()) == (("BERN", "ZÜRICH"), [1, 1, 0])
    np.savez(tmp_path / "set.npz", images=np.zeros((3, 4, 4), np.uint8), labels=["é", nfd("é"), "a"])
    assert load_images(tmp_path / "set.npz", val_fraction=0).classes == ["a", "é"]


def test_labels_in_a_single_unicode_form_keep_their_order(read):
    _, labels = read(column([nfd("Évian"), "Zug"])).target("y")
    assert labels.tolist() == [0, 1]


def test_ids_and_groups_match_in_either_unicode_form(read, tmp_path):
    for number, name in enumerate([nfd("René"), "Zoë", "Al"]):
        nifti(tmp_path / f"{name}_T1.nii", volume(number, (4, 4, 4)))
    read(f"id,{nfd('âge')},family\nRené,1,Noël\n{nfd('Zoë')},2,{nfd('Noël')}\nAl,3,Li\n")
    parts = load_volumes(tmp_path, size=(4, 4, 4), targets=["âge"], group="family", val_fraction=0)
    assert not parts.remarks
    assert "3 volumes of 2 subjects" in parts.description
