"""Subjects, groups and copies stay on one side of every reader's split."""

from pathlib import Path

import numpy as np
import pytest
from files import dicom, event_folders, nifti, noise, save, square, volume
from hypothesis import given
from hypothesis import strategies as st

from anyrank.arguments import parse_training
from anyrank.data import DataError, load_events, load_images, load_segmentation, load_volumes
from anyrank.data.files.subject_names import subjects_by_name
from anyrank.data.splitting import choose_validation
from anyrank.zoo import ZOO

PATIENTS = range(8)
SLICES = range(4)


def names(dataset):
    return [Path(dataset.sample_name(index)).name.partition(".")[0] for index in range(len(dataset))]


def write_samples(root, model, seed_of_name):
    """Samples with the same seed are copies. A classifier's samples have the class that their seed's parity gives."""
    for name, seed in seed_of_name.items():
        if model == "uvae":
            save(root / f"images/{name}.png", noise(seed, 16, 16))
            save(root / f"masks/{name}.png", square(2))
        elif model == "hebbian":
            save(root / f"class{seed % 2}/{name}.png", noise(seed, 8, 8))
        elif model == "snn":
            events = np.random.RandomState(seed).randint(0, [8, 8, 100, 2], (20, 4)).tolist()
            event_folders(root, {f"class{seed % 2}/{name}.bin": events})
        else:
            nifti(root / f"{name}.nii", volume(seed, (4, 4, 4)))


def load(model, root, *flags):
    size = {"uvae": ["--size", "16"], "barlow": ["--size", "16"]}.get(model, [])
    options = parse_training(["--model", model, "--data", str(root), "--val-fraction", "0.25", *size, *flags])
    return ZOO[model].load().load_data(options, {})


def assert_apart(parts, subject_of):
    held_out = {subject_of(name) for name in names(parts.val)}
    assert held_out
    assert not held_out & {subject_of(name) for name in names(parts.train)}
    return held_out


@pytest.mark.parametrize("model", ["uvae", "hebbian", "snn", "barlow"])
class TestEveryModel:
    def test_copies_stay_together(self, model, tmp_path):
        write_samples(tmp_path, model, {str(number): number % 16 for number in range(32)})
        for flags in ([], ["--fold", "2/3"], ["--group", "none"]):
            parts = load(model, tmp_path, *flags)
            assert_apart(parts, lambda name: int(name) % 16)
            assert len(parts.train) + len(parts.val) == 32
            assert parts.corrections

    def test_names_that_show_a_patient_stay_together(self, model, tmp_path):
        write_samples(tmp_path, model, {f"{p:04}_n{s % 2}_s{s}": 4 * p + s for p in PATIENTS for s in SLICES})
        parts = load(model, tmp_path)
        assert len(assert_apart(parts, lambda name: name[:4])) == 2
        assert "split by 8 subjects from the files' names" in parts.description
        assert not load(model, tmp_path, "--group", "none").corrections

    def test_group_takes_a_column_or_a_pattern(self, model, tmp_path):
        write_samples(tmp_path, model, {f"x{number}": number for number in range(40)})
        rows = [f"x{number},{'abcd'[number // 10]}\n" for number in range(40)]
        (tmp_path / "sites.csv").write_text("".join(["id,site\n", *rows]))
        assert len(assert_apart(load(model, tmp_path, "--group", "site"), lambda name: int(name[1:]) // 10)) == 1
        assert len(assert_apart(load(model, tmp_path, "--group", r"(\d)\."), lambda name: name[-1])) == 2

    def test_a_column_of_patients_needs_no_flag(self, model, tmp_path):
        write_samples(tmp_path, model, {f"x{number}": number for number in range(32)})
        rows = [f"{number // 4:03},x{number}\n" for number in range(32)]
        (tmp_path / "metadata.csv").write_text("".join(["patient_id,image\n", *rows]))
        assert len(assert_apart(load(model, tmp_path), lambda name: int(name[1:]) // 4)) == 2

    def test_independent_samples_are_split_by_the_seed_alone(self, model, tmp_path):
        write_samples(tmp_path, model, {f"scan_{number:02}_0": number // 10 + 2 * number for number in range(20)})
        parts = load(model, tmp_path, "--seed", "3")
        assert parts.val.rows.tolist() == sorted(np.random.RandomState(3).permutation(20)[:5])
        assert not parts.corrections
        assert not parts.remarks


@pytest.mark.parametrize(
    "tags",
    [
        lambda patient: {"PatientID": f"id{patient}"},
        lambda patient: {"PatientID": "anonymous", "StudyInstanceUID": f"1.2.{patient}"},
    ],
)
def test_dicom_files_of_a_patient_stay_together(tags, tmp_path):
    for number in range(32):
        dicom(tmp_path / f"masked/images/{number}.dcm", noise(number, 16, 16), **tags(number % 8))
        save(tmp_path / f"masked/masks/{number}.png", square(1))
        dicom(tmp_path / f"classes/{number // 16}/{number}", noise(number, 16, 16), **tags(number % 8))
    for parts in (
        load_segmentation(tmp_path / "masked", size=(16, 16)),
        load_images(tmp_path / "classes", fold=(1, 4)),
    ):
        assert len(assert_apart(parts, lambda name: int(name) % 8)) == 2


def test_a_sample_without_a_group_is_refused(tmp_path):
    write_samples(tmp_path, "hebbian", {name: seed for seed, name in enumerate(["a-1", "a-2", "b-1", "b-2", "stray"])})
    with pytest.raises(DataError, match=r"(?s)1 sample\(s\) get no subject.*stray\.png"):
        load_images(tmp_path, group="^(.)-")
    with pytest.raises(DataError, match=r"names a column, but .* has no \.csv"):
        load_images(tmp_path, group="patient")


def test_too_few_subjects_name_the_way_out(tmp_path):
    write_samples(tmp_path, "snn", {f"user{number // 4}_{number}": number for number in range(8)})
    with pytest.raises(DataError, match=r"2 training subject\(s\) are too few for --fold 1/3.*--group none"):
        load_events(tmp_path, fold=(1, 3))


def test_leaks_between_the_given_splits_are_named(tmp_path):
    write_samples(tmp_path / "train", "hebbian", {"a1": 0, "b1": 1})
    write_samples(tmp_path / "val", "hebbian", {"a2": 2, "c1": 1})
    (remark,) = load_images(tmp_path).remarks
    assert "class1/b1.png is in train and val" in remark
    with pytest.raises(DataError, match="a: train and val"):
        load_images(tmp_path, group="^(.)")


def test_blank_slices_do_not_tie_patients_together(tmp_path):
    write_samples(tmp_path, "uvae", {f"patient{p}_{s}": 4 * p + s for p in PATIENTS for s in SLICES})
    for patient in PATIENTS:
        save(tmp_path / f"images/patient{patient}_0.png", np.zeros((16, 16), np.uint8))
    assert len(load_segmentation(tmp_path, size=(16, 16), val_fraction=0.25).val) == 8


def test_volumes_that_are_copies_join_their_subjects(tmp_path):
    write_samples(tmp_path, "barlow", {f"sub-{p}_ses-{s}_T1w": p % 4 if s else 9 + p for p in PATIENTS for s in (0, 1)})
    assert_apart(load_volumes(tmp_path, size=(4, 4, 4), val_fraction=0.25), lambda name: int(name[4]) % 4)


@pytest.mark.parametrize(
    "pattern",
    [
        "{p:04}_n{half}_s{s}",
        "P{p:02}S{s}",
        "slice{s}_patient{p}",
        "site{site}_case_{p}_{s}",
        "TCGA_CS_49{p}_19960809/TCGA_CS_49{p}_19960809_{s}",
        "{p:08}_{s:03}",
        "{p}/{s}",
        "{p}_{side}",
        "{word}_slice{s}",
        "{word}_jpg.rf.{p}{s}abcdef",
        "2022_0{site}_{word}_jpg.rf.{p}{s}abcdef",
        "CNV-10160{p}-{s}",
    ],
)
def test_names_that_show_subjects(pattern):
    pairs = [(p, s) for p in PATIENTS for s in SLICES]
    sides = ["left", "right", "top", "front"]
    texts = [
        pattern.format(p=p, s=s, half=s % 2, site=p % 2, side=sides[s], word="ab" + "cdefghij"[p]) for p, s in pairs
    ]
    subjects = subjects_by_name(texts, [0] * len(texts), lambda row: noise(row, 4, 4))
    assert None not in subjects
    assert len(set(subjects)) == len({(subject, p) for subject, (p, _) in zip(subjects, pairs, strict=True)}) == 8


@pytest.mark.parametrize(
    "pattern",
    [
        "{n}",
        "img_{n:04}",
        "CHNCXR_{n:04}_{half}",
        "case_{n:03}_0000",
        "200{p}_{s:06}",
        "IMG_2020010{p}_{n}",
        "{word}_{s}",
    ],
)
def test_names_that_show_none(pattern):
    texts = [pattern.format(n=n, p=n // 4, s=n % 4, half=n % 2, word="ab" + "cdefghij"[n // 4]) for n in range(32)]
    assert set(subjects_by_name(texts, [0] * 32, lambda row: noise(row, 4, 4))) == {None}


def test_the_pixels_decide_where_a_name_could_be_a_patients_or_a_breeds():
    texts = [f"ab{letter}_{number}" for letter in "cdefghij" for number in SLICES]
    subjects = subjects_by_name(texts, [0] * 32, lambda row: noise(row // 4, 8, 8) // 2 + noise(99 + row, 8, 8) // 8)
    assert subjects == [text[:4] for text in texts]


@pytest.mark.parametrize("pattern", ["n0{p}_{s}", "person{p}_{s}"])
def test_a_class_is_no_subject(pattern):
    texts = [pattern.format(p=p, s=s) for p in PATIENTS for s in SLICES]
    assert set(subjects_by_name(texts, [row // 4 for row in range(32)], lambda row: noise(row // 4, 4, 4))) == {None}


@given(
    rows=st.lists(st.tuples(st.integers(0, 20), st.none() | st.integers(0, 9), st.integers(0, 3)), min_size=2),
    seed=st.integers(0, 9),
)
def test_no_group_or_link_is_cut_and_every_class_is_trained_on(rows, seed):
    groups, links, labels = zip(*rows, strict=True)
    try:
        is_val = choose_validation(
            len(rows), 0.3, seed, groups=np.array(groups), links=[links], labels=np.array(labels)
        )
    except DataError:
        return
    assert 0 < is_val.sum() < len(rows)
    for values in (np.array(groups), np.array(links)):
        assert set(values[is_val]) & set(values[~is_val]) <= {None}
    assert set(np.array(labels)[~is_val]) == set(labels)
