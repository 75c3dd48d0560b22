"""NRRD, MHA and DICOM series give what the same scan gives as NIfTI."""

import numpy as np
import pytest
import torch
from files import dicom, nifti, strip_dicom_header, volume
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, EnhancedMRImageStorage, ExplicitVRLittleEndian, generate_uid

from anyrank.data import DataError, load_volumes

sitk = pytest.importorskip("SimpleITK")

VOXELS = volume(0, (6, 7, 8))  # The axes run to the right, the front and the top.
VOXELS[..., 1::2] /= 2  # Whole numbers can hold the first slice, but not the second.


def read(root, **settings):
    return load_volumes(root, size=VOXELS.shape, val_fraction=0, **settings)


@pytest.fixture
def expected(tmp_path):
    nifti(tmp_path / "clean/a.nii", VOXELS)
    return read(tmp_path / "clean").train[0][0]


def write_itk(file):
    file.parent.mkdir(exist_ok=True)
    # ITK's own axes run to the left, the back and the top, and its arrays are (z, y, x).
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS[::-1, ::-1].T), str(file))


def write_series(folder, heights=range(8), prefix=""):
    folder.mkdir(parents=True, exist_ok=True)
    series = generate_uid()
    for number, height in enumerate(heights):
        scan = Dataset()
        scan.file_meta = FileMetaDataset()
        scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        scan.SOPClassUID = CTImageStorage
        scan.SeriesInstanceUID = series
        scan.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        scan.ImagePositionPatient = [0, 0, 2.5 * height]
        scan.PixelSpacing = [1, 1]
        scan.PatientID = folder.parent.name
        scan.RescaleSlope = 1 / (1 + height % 2)
        scan.RescaleIntercept = -10 * height  # Each slice has its own, so a reader that skips it goes wrong.
        scan.set_pixel_data(
            ((VOXELS[::-1, ::-1, height].T + 10 * height) / scan.RescaleSlope).astype(np.int16), "MONOCHROME2", 16
        )
        scan.save_as(folder / f"{prefix}IM{5 * number % 11}", enforce_file_format=True)  # The names are out of order.


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_nrrd_and_metaimage(suffix, expected, tmp_path):
    write_itk(tmp_path / f"data/a{suffix}")
    write_itk(tmp_path / "data/a.seg.nrrd")
    parts = read(tmp_path / "data")
    assert len(parts.train) == 1
    assert torch.equal(parts.train[0][0], expected)


def test_dicom_series_are_sorted_by_position_and_joined_to_the_table_by_their_folder(expected, tmp_path):
    write_series(tmp_path / "data/p1/T1")
    write_series(tmp_path / "data/p2", prefix="a")
    write_series(tmp_path / "data/p2", prefix="b")
    (tmp_path / "data/subjects.csv").write_text("subject,age\np1,30\np2,41\np3,50")
    parts = read(tmp_path / "data", targets=["age"])
    assert [parts.train[index][1].item() for index in range(len(parts.train))] == [30, 41, 41]
    assert all(torch.equal(parts.train[index][0], expected) for index in range(3))


@pytest.mark.parametrize(
    ("heights", "message"), [([0, 1, 2, 4, 5, 6], "2.5 mm apart, but 5 mm"), ([0, 1, 2, 0, 1, 2], "time series")]
)
def test_a_series_with_a_gap_or_with_repeats_is_refused(heights, message, tmp_path):
    write_series(tmp_path / "p1", heights)
    with pytest.raises(DataError, match=message):
        read(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    write_itk(tmp_path / "a.nrrd")
    (tmp_path / "a.nrrd").write_bytes((tmp_path / "a.nrrd").read_bytes()[:-100])
    with pytest.raises(DataError, match=r"a\.nrrd"):
        read(tmp_path)


def test_scans_beside_their_conversions_get_a_remark_and_can_be_left_out(tmp_path):
    nifti(tmp_path / "a.nii", VOXELS)
    write_series(tmp_path / "raw")
    assert "--no-itk" in read(tmp_path).remarks[0]
    assert len(read(tmp_path, itk=False).train) == 1


def test_a_patients_series_stay_in_one_split_and_a_localizer_is_named(tmp_path):
    for patient in ("p1", "p2"):
        write_series(tmp_path / patient / "T1")
        write_series(tmp_path / patient / "T2")
    write_series(tmp_path / "p1/localizer", range(3))
    parts = read(tmp_path)
    assert "4 volumes of 2 subjects" in parts.description
    assert "too few slices" in parts.remarks[0]


@pytest.mark.parametrize(("header", "voxels"), [("a.hdr", "a.img"), ("a.mhd", "a.raw"), ("a.nhdr", "a.raw")])
def test_new_voxels_beside_an_old_header_are_read(header, voxels, tmp_path):
    write_itk(tmp_path / header)
    before = read(tmp_path).train[0][0]
    (-np.fromfile(tmp_path / voxels, np.float32)).tofile(tmp_path / voxels)
    torch.testing.assert_close(read(tmp_path).train[0][0], -before)


@pytest.mark.parametrize("field", ["LIST\ns0.raw\ns1.raw", "s%d.raw 0 1 1"])
def test_new_voxels_in_one_of_several_files_are_read(field, tmp_path):
    (tmp_path / "a.mhd").write_text(f"NDims = 3\nDimSize = 4 4 2\nElementType = MET_UCHAR\nElementDataFile = {field}\n")
    for number in (0, 1):
        (tmp_path / f"s{number}.raw").write_bytes(bytes(range(16)))
    before = read(tmp_path).train[0][0]
    (tmp_path / "s1.raw").write_bytes(bytes(16))
    assert not read(tmp_path).train[0][0].equal(before)


def test_a_series_without_preambles(expected, tmp_path):
    write_series(tmp_path / "data/a")
    for file in (tmp_path / "data/a").iterdir():
        strip_dicom_header(file)
    torch.testing.assert_close(read(tmp_path / "data").train[0][0], expected)


def write_enhanced(file, heights, **tags):
    def sequence(**fields):
        item = Dataset()
        item.update(fields)
        return [item]

    frames = [sequence(PlanePositionSequence=sequence(ImagePositionPatient=[0, 0, 2 * z]))[0] for z in heights]
    shared = sequence(
        PlaneOrientationSequence=sequence(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        PixelMeasuresSequence=sequence(PixelSpacing=[1, 1], SliceThickness=2),
    )
    pixels = (2 * VOXELS[::-1, ::-1].T[list(heights)]).astype(np.uint16)
    tags |= {"SharedFunctionalGroupsSequence": shared, "PerFrameFunctionalGroupsSequence": frames}
    dicom(file, pixels, SOPClassUID=EnhancedMRImageStorage, SeriesInstanceUID="1.2.3", **tags)


@pytest.mark.parametrize("heights", [range(8), range(7, -1, -1)])
def test_an_enhanced_file_is_a_volume(heights, expected, tmp_path):
    write_enhanced(tmp_path / "data/a.dcm", heights)
    torch.testing.assert_close(read(tmp_path / "data").train[0][0], expected)


@pytest.mark.parametrize(
    ("files", "tags", "message"),
    [
        ([[0, 0, 1, 1, 2, 2]], {}, "time series"),
        ([[0, 1, 2, 0, 1, 2]], {}, "time series"),
        ([[3, 3, 3, 3]], {}, "time series"),
        ([range(8), range(8)], {}, "time series"),
        ([[0, 2, 1, 3]], {}, "not in the order"),
        ([[0, 1, 2, 4]], {}, "4 mm before frame 4"),
        ([range(8)], {"FrameTime": 33}, "a film"),
    ],
)
def test_frames_that_are_not_one_volume_are_refused(files, tags, message, tmp_path):
    for number, heights in enumerate(files):
        write_enhanced(tmp_path / f"{number}.dcm", heights, **tags)
    with pytest.raises(DataError, match=message):
        read(tmp_path)
