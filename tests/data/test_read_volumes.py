"""Volumes and tables of subjects, in their clean and their odd forms."""

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from files import nifti, volume
from hypothesis import given
from hypothesis import strategies as st

from anyrank.data import DataError, load_volumes
from anyrank.data.formats.tables import Table

SIZE = (6, 7, 8)
CLEAN = "subject,age,sex\n007,20.5,F\n7,30,M\n70,89,F\n8,,M\n"


def load(root, **settings):
    return load_volumes(root, **{"size": SIZE, "val_fraction": 0} | settings)


def standardised(voxels):
    return torch.tensor((voxels - voxels.mean()) / voxels.std(), dtype=torch.float32)[None]


@pytest.fixture
def study(tmp_path):
    for number, subject in enumerate(["007", "7", "70", "8"]):
        nifti(tmp_path / f"images/{subject}_T1.nii.gz", volume(number, (6 + number, 7, 8)))
    (tmp_path / "subjects.csv").write_text(CLEAN)
    return tmp_path


def targets_of(parts):
    names = [parts.train.sample_name(row).split("/")[-1].split("_")[0] for row in range(len(parts.train))]
    return {name: parts.train[row][1].nan_to_num(-1).tolist() for row, name in enumerate(names)}


EXPECTED = {"007": [20.5, 0], "7": [30, 1], "70": [89, 0], "8": [-1, 1]}


def reoriented(voxels):
    return nibabel.Nifti1Image(voxels, np.eye(4)).as_reoriented([[2, -1], [0, -1], [1, 1]])


def scaled(voxels):
    image = nibabel.Nifti1Image(voxels.astype(np.int16), np.eye(4))
    image.header.set_slope_inter(0.5, 3)
    return image


FORMS = {
    "reoriented.nii.gz": reoriented,
    "scaled.nii": scaled,
    "big-endian.NII": lambda v: nibabel.Nifti1Image(v, np.eye(4), nibabel.Nifti1Header(endianness=">")),
    "sheared.nii": lambda v: nibabel.Nifti1Image(v, np.eye(4) + np.eye(4, k=1) * 0.2),
    "second.nii": lambda v: nibabel.Nifti2Image(v, np.eye(4)),
    "freesurfer.mgz": lambda v: nibabel.MGHImage(v, np.eye(4)),
    "analyze.hdr": lambda v: nibabel.AnalyzeImage(v[::-1], None),  # which runs from right to left
    "trailing.nii": lambda v: nibabel.Nifti1Image(v[..., None], np.eye(4)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_volume(name, tmp_path):
    nibabel.save(FORMS[name](volume(0, SIZE)), tmp_path / name)
    torch.testing.assert_close(load(tmp_path).train[0][0], standardised(volume(0, SIZE)))


def test_growing_is_trilinear_and_shrinking_does_not_alias(tmp_path):
    nifti(tmp_path / "small/a.nii", volume(0, (3, 4, 5)))
    grown = F.interpolate(torch.tensor(volume(0, (3, 4, 5)))[None, None], SIZE, mode="trilinear")[0, 0].numpy()
    torch.testing.assert_close(load(tmp_path / "small").train[0][0], standardised(grown))
    ramp = np.linspace(0, 1, 21)[None, :, None] + np.zeros((18, 21, 24))
    nifti(tmp_path / "large/a.nii", ramp + (np.arange(18) % 2)[:, None, None])
    shrunk = load(tmp_path / "large").train[0][0][0, 1:-1]
    assert shrunk.std(0).max() < 0.25 * shrunk.std(1).min()


def test_nan_and_constant_volumes_are_mended_and_told_every_time(tmp_path):
    holed = volume(0, SIZE)
    holed[0, 0, :3] = np.nan
    nifti(tmp_path / "a.nii", holed)
    nifti(tmp_path / "b.nii", np.full(SIZE, 7.0))
    for parts in (load(tmp_path), load(tmp_path)):
        assert parts.train[0][0].isfinite().all()
        assert not parts.train[1][0].any()
        assert ["a.nii (3)" in parts.remarks[0], "b.nii" in parts.remarks[1]] == [True, True]


def test_all_unreadable_files_are_named_at_once(tmp_path):
    nifti(tmp_path / "fine.nii", volume(0, SIZE))
    nifti(tmp_path / "series.nii", volume(0, (*SIZE, 3)))
    (tmp_path / "cut.nii").write_bytes((tmp_path / "fine.nii").read_bytes()[:500])
    with pytest.raises(DataError, match=r"(?s)2 file.*cut\.nii.*series\.nii: .*\(6, 7, 8, 3\), as in a time series"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        ("Who,What,\n" + CLEAN, "utf-8"),
        ("".join(f",{line}\n" for line in CLEAN.replace("subject", "code").split()), "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t").replace("\t\t", "\tn/a\t"), "utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","), "utf-8"),
        ("Études, été 2020;;\n;;\n" + CLEAN.replace(",", ";").replace("89", "89+") + ";;\n", "cp1252"),
        ('Sex, Age, Subject\nm, , 8\n\nf, "20,5", 007\nM, 30, 7\nF, 89, 70\nF, 89, 70', "utf-8"),
    ],
)
def test_every_form_of_table_joins_by_id(text, encoding, study):
    (study / "subjects.csv").write_bytes(text.encode(encoding))
    parts = load(study, targets=["age", "sex"])
    assert targets_of(parts) == EXPECTED
    assert parts.facts["targets"] == {"age": [], "sex": ["F", "M"]}
    assert parts.remarks == ["1 scan(s) have no age, and are left out of its probe."]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_accents_survive_every_encoding(encoding, tmp_path):
    (tmp_path / "table.csv").write_bytes("id,site\n1,Zürich\n2,Šibenik €\n".encode(encoding))
    assert Table(tmp_path / "table.csv").column("site") == ["Zürich", "Šibenik €"]


def test_a_byte_that_no_encoding_explains_spoils_only_its_own_cell(tmp_path):
    (tmp_path / "table.csv").write_bytes(b"id,age,note\n1,30,M\x81ller\n2,40,\n")
    assert Table(tmp_path / "table.csv").column("age") == ["30", "40"]


@given(
    values=st.lists(st.floats(-1e6, 1e6), min_size=3, max_size=8, unique=True),
    delimiter=st.sampled_from("\t;,"),
    mark=st.sampled_from(".,"),
)
def test_numbers_read_back_whatever_the_delimiter_and_decimal_mark(tmp_path_factory, values, delimiter, mark):
    cells = [f'"{value!r}"'.replace(".", mark).strip('"' * (mark != delimiter)) for value in values]
    file = tmp_path_factory.mktemp("table") / "table.csv"
    file.write_text("\n".join(f"{n}{delimiter}{cell}" for n, cell in [("id", "y"), *enumerate(cells)]))
    assert Table(file).target("y")[1].tolist() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("age", "ages"), "no column 'age'. Did you mean 'ages'"),
        (CLEAN + "9,4O,F\n", "holds numbers, but also:\n  4O"),
        (CLEAN + "7,31,M\n", "rows for '7' that disagree"),
        (CLEAN + "9,20,5,F\n", "more cells than it has columns"),
        ("subject,age\nA,1\nB,2\nC,3\n", "No scan's name or folder starts with an id"),
        ("", "needs a row of column names"),
    ],
)
def test_a_bad_table_is_explained(text, message, study):
    (study / "subjects.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        load(study, targets=["age"])


def test_scans_and_rows_without_a_partner_are_reported(study):
    (study / "subjects.csv").write_text(CLEAN.replace("70,", "71,"))
    remarks = " ".join(load(study, targets=["age"]).remarks)
    assert "1 scan(s) have no row in" in remarks
    assert "70_T1.nii.gz. 1 row(s) have no scan: 71." in remarks


def test_a_bids_tree_gives_its_t1_scans_and_is_split_by_subject(tmp_path):
    for subject in range(6):
        for session in "ab":
            folder, stem = tmp_path / f"sub-0{subject}/ses-{session}", f"sub-0{subject}_ses-{session}"
            for name in (f"anat/{stem}_T1w", f"anat/{stem}_T2w", f"func/{stem}_bold"):
                nifti(folder / f"{name}.nii.gz", volume(subject, SIZE))
    nifti(tmp_path / "derivatives/sub-00/anat/sub-00_T1w.nii.gz", volume(0, SIZE))
    (tmp_path / "participants.tsv").write_text("participant_id\tage\n" + "".join(f"sub-0{n}\t{n}\n" for n in range(6)))
    for seed in range(4):
        parts = load(tmp_path, targets=["age"], val_fraction=0.3, seed=seed)
        train, val = ({each[row][1].item() for row in range(len(each))} for each in (parts.train, parts.val))
        assert (len(parts.train), len(parts.val), len(train | val), train & val) == (8, 4, 6, set())
    assert "12 volumes of 6 subjects" in load(tmp_path, pattern="*_T2w.nii.gz").description


def test_a_subject_in_two_parts_is_refused(tmp_path):
    for name in ("train/sub-1_run-1", "train/sub-2", "test/sub-1_run-2"):
        nifti(tmp_path / f"{name}.nii", volume(0, SIZE))
    with pytest.raises(DataError, match="sub-1: "):
        load(tmp_path)


@pytest.mark.parametrize("shape", [(4, *SIZE), (4, 1, *SIZE)])
def test_a_stack_is_joined_by_order(shape, tmp_path):
    np.save(file := tmp_path / "stack.npy", stack := volume(0, shape))
    (tmp_path / "table.csv").write_text(CLEAN)
    image, values = load(file, targets=["age"]).train[2]
    torch.testing.assert_close(image, standardised(stack[2].reshape(SIZE)))
    assert values.tolist() == [89]
    (tmp_path / "table.csv").write_text(CLEAN + "9,1,F\n")
    with pytest.raises(DataError, match=r"stacks 4 volumes, but .* has 5 rows"):
        load(file, targets=["age"])


def test_a_stack_is_never_unpickled(tmp_path):
    np.save(tmp_path / "stack.npy", np.array([{}], object))
    with pytest.raises(DataError, match="pickles are never loaded"):
        load(tmp_path / "stack.npy")


def test_real_formats_agree(shared):
    names = ("anatomical.nii", "anatomical.mgz", "anatomical_analyze.hdr")
    first, *others = (load(shared("data/mri-formats"), pattern=name).train[0][0] for name in names)
    for other in others:
        torch.testing.assert_close(other, first)


def test_real_hippocampi_skip_their_masks_and_split_by_group(shared):
    parts = load(shared("data/mri-hippocampus/hippocampus.tar.gz"), group="group", val_fraction=0.2)
    train, val = (
        {(int(each.sample_name(n)[-10:-7]) + 1) // 2 for n in range(len(each))} for each in (parts.train, parts.val)
    )
    assert len(parts.train) + len(parts.val) == 50
    assert not train & val
