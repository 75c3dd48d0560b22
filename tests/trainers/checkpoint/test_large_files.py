"""Large checkpoints: written and sent one tensor at a time, and flushed while training goes on."""

import errno
import os
import threading
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from jobs import largest_gap, train, weights
from torch import nn
from toys import TOY, toy

from anyrank.trainers import Options, RunError
from anyrank.trainers.checkpoint import run_folder, tensor_files
from anyrank.trainers.checkpoint.run_folder import RunFolder
from anyrank.trainers.checkpoint.serialization import read_checkpoint, save_checkpoint


def test_safetensors_reads_what_is_written_piece_by_piece(tmp_path):
    tied = torch.randn(3, 4)
    tensors = {
        "odd bytes": torch.tensor([True, False, True]),
        "tied": tied,
        "tied too": tied,
        "a column": tied[:1, 2],
        "channels_last": torch.randn(2, 3, 4, 5).bfloat16().to(memory_format=torch.channels_last),
        "scalar ä": torch.tensor(3),
        "empty": torch.empty(0, 2),
        "complex": torch.randn(2, dtype=torch.complex64).conj(),
    }
    file = tmp_path / "file.safetensors"
    file.write_bytes(b"".join(tensor_files.safetensors_chunks(tensors, {"note": "ü"})))
    torch.testing.assert_close(safetensors.torch.load_file(file), tensors, rtol=0, atol=0)

    read, header = tensor_files.read_safetensors(file)
    torch.testing.assert_close(read, tensors, rtol=0, atol=0)
    assert header == {"note": "ü"}


@pytest.mark.parametrize("disk_fails", [False, True])
def test_a_save_does_not_wait_for_the_disk_and_the_checkpoint_before_stays_until_then(
    disk_fails, tmp_path, monkeypatch
):
    may_finish = threading.Event()
    fsync = os.fsync

    def slow_fsync(descriptor):
        if os.fstat(descriptor).st_size > run_folder.MIN_BACKGROUND_BYTES:
            assert may_finish.wait(20)
            if disk_fails:
                raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

    def saved():
        return sorted(file.name[-13] for file in tmp_path.glob("checkpoints/*"))

    state = {"large": torch.ones(2**21)}
    with RunFolder(Options(model="any", out=tmp_path)) as folder:
        save_checkpoint(folder, state, step=1, keep=1)
        monkeypatch.setattr(os, "fsync", slow_fsync)
        with folder.flushing_in_background():
            save_checkpoint(folder, state, step=2, keep=1)
        state["large"].zero_()  # Training goes on.
        assert saved() == ["1", "2"]
        assert read_checkpoint(tmp_path / "checkpoints/step-000000002.safetensors")["large"].all()

        may_finish.set()
        if disk_fails:
            with pytest.raises(RunError, match="Input/output error"):
                folder.wait_for_disk()
    assert saved() == (["1", "2"] if disk_fails else ["2"])


def with_large_layer(recipe):
    return replace(recipe, model=nn.Sequential(nn.Linear(5, 600), nn.Linear(600, 1000), nn.Linear(1000, 2)))


def test_large_tensors_reach_every_rank_on_resuming(tmp_path):
    flags = [*TOY, "--precision", "fp64", "--epochs", 2, "--checkpoint-every", 3]
    train(tmp_path / "whole", *flags, hook=toy(with_large_layer))
    train(tmp_path / "cut", *flags, "--max-steps", 7, hook=toy(with_large_layer))
    job = train(tmp_path / "cut", "--resume", processes=2, hook=toy(with_large_layer))
    assert "warning" not in job.output
    assert largest_gap(weights(tmp_path / "whole"), weights(tmp_path / "cut")) < 1e-9
    assert len(list(tmp_path.glob("whole/checkpoints/*"))) == 2
