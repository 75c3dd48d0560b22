"""Headers that promise more than their file holds, and data that looks like more header."""

import gzip
import io
import tracemalloc
import zipfile

import nibabel
import numpy as np
import pytest

from anyrank.data.formats.arrays import Stored, read_array
from anyrank.data.formats.event_files import read_events
from anyrank.data.formats.scans import Scan, decode_scan

HUGE = (800, 800, 800)


def assert_cut_short_in_little_memory(read):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="cut short"):
            read()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize(
    ("name", "header_class"),
    [
        ("a.nii", nibabel.Nifti1Header),
        ("a.nii.gz", nibabel.Nifti1Header),
        ("a.nii.gz", nibabel.Nifti2Header),
        ("a.mgh", nibabel.freesurfer.mghformat.MGHHeader),
        ("a.mgz", nibabel.freesurfer.mghformat.MGHHeader),
        ("a.hdr", nibabel.AnalyzeHeader),
        ("a.hdr.gz", nibabel.AnalyzeHeader),
    ],
)
def test_a_volume_that_promises_too_much(name, header_class, tmp_path):
    header = header_class()
    header.set_data_shape(HUGE)
    header.set_data_dtype(np.float32)
    pack = gzip.compress if name.endswith("z") else bytes
    (tmp_path / name).write_bytes(pack(header.binaryblock + bytes(300)))
    if "hdr" in name:
        (tmp_path / name.replace("hdr", "img")).write_bytes(pack(bytes(8)))
    assert_cut_short_in_little_memory(lambda: decode_scan(Scan(tmp_path / name), size=(4, 4, 4)))


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "images-idx3-ubyte", "images-idx3-ubyte.gz"])
def test_an_array_that_promises_too_much(name, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": HUGE})
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    idx = b"\0\0\x08\x03" + np.array(HUGE, ">u4").tobytes()
    (tmp_path / "images-idx3-ubyte").write_bytes(idx)
    (tmp_path / "images-idx3-ubyte.gz").write_bytes(gzip.compress(idx))
    assert_cut_short_in_little_memory(lambda: read_array(Stored(tmp_path / name)))


@pytest.mark.parametrize("last_line", [b"", b"#\r\n", b"# caf\xc3\xa9\n", b"#End Of ASCII Header\r\n"])
def test_a_davis_event_that_starts_like_a_comment(last_line, tmp_path):
    """At x = 160 and y = 140, the second byte is a line feed. So is the last byte of the time 10."""
    for first_y in range(140, 144):
        for first_x in (0, 160, 208, 345):
            x = np.array([first_x, 5, 6])
            y = np.array([first_y, 140, 8])
            words = np.stack([y << 22 | x << 12 | 1 << 11, [10, 20, 30]], 1).astype(">u4")
            (tmp_path / "a.aedat").write_bytes(b"#!AER-DAT2.0\r\n" + last_line + words.tobytes())
            events = read_events(tmp_path / "a.aedat")
            assert np.array_equal(events, [x, y, [0, 10, 20], [1, 1, 1]])


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (b"2.0", np.array([0x80000025, 0x10001805, 0x10005005], "<u4")),
        (b"2.0", np.array([0x80002025, 0x10001805, 0x10005005], "<u4")),
        (b"3.0", np.array([0x8025, 0x6001, 0x0005, 0x2003, 0x200A], "<u2")),
    ],
)
def test_a_prophesee_word_that_starts_like_a_comment(version, words, tmp_path):
    pytest.importorskip("expelliarmus")
    (tmp_path / "a.raw").write_bytes(b"% evt " + version + b"\n" + words.tobytes())
    x, y, _, _ = read_events(tmp_path / "a.raw")
    assert (x.tolist(), y.tolist()) == ([3, 10], [5, 5])
