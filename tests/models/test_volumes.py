"""The uVAE on volumes, the sliding window, and the augmentation of patches."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from anyrank.data.augment import VOLUME_WARP_NOISE, warp_volumes
from anyrank.models import UVAE, sliding_window
from anyrank.models.segmentation import soft_dice_loss
from anyrank.models.uvae import _Block, _FoldedBlock

SIDES = st.tuples(*[st.integers(1, 19)] * 3)


@given(SIDES, st.tuples(*[st.floats(0.5, 6)] * 3), st.integers(0, 2))
def test_the_network_takes_any_size_and_spacing(size, spacing, latent):
    logits, mean, _ = UVAE(size, 2, 3, width=1, latent=latent, spacing=spacing)(torch.rand(2, 2, *size))
    assert (logits.shape, mean.shape) == ((2, 3, *size), (2, latent))


def test_thick_slices_are_pooled_only_once_the_other_axes_have_caught_up():
    model = UVAE((64, 64, 16), width=1, latent=0, spacing=(1, 1, 4))
    pools = [model.get_submodule(f"uEnc{level}").rescale.kernel_size for level in model.levels]
    assert pools == [(2, 2, 1), (2, 2, 1), (2, 2, 2), (2, 2, 2)]


def test_the_pooling_is_torchs():
    pool = UVAE((16, 16, 8), width=1, latent=0, spacing=(1, 1, 4)).uEnc2.rescale
    x = torch.randn(2, 3, 4, 6, 5)
    torch.testing.assert_close(pool(x), F.avg_pool3d(x, (2, 2, 1)))


def test_the_folded_block_gives_what_upsampling_gives():
    block = UVAE((8, 8, 8), width=2, latent=0).double().dec2
    x = torch.randn(2, 4, 3, 4, 5).double()
    assert isinstance(block, _FoldedBlock)
    torch.testing.assert_close(block(x), _Block.forward(block, x))


@given(SIDES, st.tuples(*[st.integers(4, 12)] * 3))
def test_windows_cover_every_voxel_in_its_own_place(shape, size):
    volume = torch.rand(2, *shape).double()

    def segment(windows):
        assert windows.shape == (1, 2, *size)
        return 3 * windows[:, [1, 0, 0]]

    torch.testing.assert_close(sliding_window(segment, volume, size), 3 * volume[[1, 0, 0]])


def test_a_windows_border_hardly_counts():
    def segment(windows):
        return F.pad(windows[:, :, 1:-1], (0, 0, 0, 0, 1, 1))

    assert sliding_window(segment, torch.ones(1, 48, 2, 2), (16, 2, 2))[:, 1:-1].min() > 0.99


@pytest.mark.parametrize("classes", [2, 4])
def test_the_dice_loss_is_monais(classes):
    losses = pytest.importorskip("monai.losses")
    logits, masks = torch.randn(3, classes, 4, 5, 6), torch.randint(classes, (3, 4, 5, 6))
    loss = losses.DiceLoss(False, to_onehot_y=True, softmax=True, reduction="none", smooth_nr=1, smooth_dr=1)
    expected = loss(logits, masks[:, None]).flatten(1).mean(1)
    logits = logits[:, 1:] - logits[:, :1] if classes == 2 else logits
    torch.testing.assert_close(soft_dice_loss(logits, masks), expected)
    padded = F.pad(logits, (0, 2)), F.pad(masks, (0, 2), value=255)
    torch.testing.assert_close(soft_dice_loss(*padded, ignore_index=255), expected)


def test_without_noise_a_warp_changes_nothing():
    volumes, masks = torch.rand(2, 3, 4, 5, 6), torch.randint(3, (2, 4, 5, 6))
    warped = warp_volumes(volumes, masks, torch.full((2, VOLUME_WARP_NOISE), 0.5), 0.3, (1, 2, 3))
    torch.testing.assert_close(warped, (volumes, masks))


def test_a_ball_in_thick_slices_stays_a_ball_when_it_is_turned_and_its_mask_follows_it():
    spacing = (1, 2, 3)
    axes = [(torch.arange(60 // step) + 0.5) * step - 30 for step in spacing]
    x, y, z = torch.meshgrid(*axes, indexing="ij")
    ball = x**2 + y**2 + z**2 < 22**2
    mask = (ball * (1 + (x + y + z > 0)))[None]
    noise = torch.full((1, VOLUME_WARP_NOISE), 0.5)
    noise[:, 6:9] = torch.tensor([1, 0, 0.9])
    volume, turned = warp_volumes(mask[None].float(), mask, noise, 0.5, spacing)
    assert ((turned > 0) != ball).sum() < 0.1 * ball.sum()
    assert (turned != mask).sum() > 0.2 * ball.sum()
    assert (volume[0].round() != turned).sum() < 0.15 * ball.sum()
