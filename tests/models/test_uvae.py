import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.distributions import Normal

from anyrank.models import UVAE, ModelError, dice, kl_divergence, segmentation_loss, uvae
from anyrank.zoo.uvae import count_active_units


def test_published_option_reproduces_the_reference(shared):
    model = UVAE((128, 64), width=2, latent=4, published=True).eval()
    model.load_state_dict(load_file(shared("reference/uvae-weights.safetensors")))
    expected = load_file(shared("reference/uvae-outputs.safetensors"))
    logits, mean, log_var = model(expected.pop("image"))
    actual = {"logits": logits, "mu": mean, "log_var": log_var, "kl_sum": kl_divergence(mean, log_var).sum()[None]}
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_has_the_published_number_of_parameters():
    assert sum(parameter.numel() for parameter in UVAE((640, 512), published=True).parameters()) == 863_394


@pytest.mark.parametrize(
    ("size", "channels", "classes", "latent", "outputs"),
    [((50, 70), 3, 2, 8, 1), ((7, 129), 5, 4, 1, 4), ((64, 64), 1, 3, 0, 3)],
)
def test_takes_any_size_channels_and_classes(size, channels, classes, latent, outputs):
    model = UVAE(size, channels, classes, width=2, latent=latent)
    logits, mean, log_var = model(torch.rand(2, channels, *size), torch.randn(2, latent))
    assert (logits.shape, mean.shape) == ((2, outputs, *size), (2, latent))
    (segmentation_loss(logits, torch.randint(classes, (2, *size))) + kl_divergence(mean, log_var)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert any(name.startswith(("enc", "bot")) for name in model.state_dict()) == bool(latent)


def test_wrong_sizes_are_named():
    with pytest.raises(ModelError, match="multiples of 64, not 100x128"):
        UVAE((100, 128), published=True)
    with pytest.raises(ModelError, match=r"\(64, 64\), not \(32, 64\)"):
        UVAE((64, 64), width=1)(torch.rand(2, 1, 32, 64))


def test_z_is_sampled_only_when_noise_is_given():
    torch.manual_seed(0)
    model, images = UVAE((128, 128), width=4).double(), torch.rand(2, 1, 128, 128).double()
    assert torch.equal(model(images).logits, model(images, torch.zeros(2, 8)).logits)
    assert not torch.equal(model(images).logits, model(images, torch.randn(2, 8)).logits)


@pytest.mark.parametrize("published", [False, True])
def test_only_the_published_network_floors_sigma_and_has_a_bottleneck_that_dies(published):
    model = UVAE((64, 64), width=2, published=published)
    model.bot11.bias.data.fill_(-9)
    model.bot12.bias.data.fill_(-50)
    result = model(torch.rand(2, 1, 64, 64))
    result.mean.sum().backward()
    assert bool((result.log_var >= 0).all()) == published
    assert bool((model.bot11.weight.grad == 0).all()) == published


def test_convolutions_run_in_channels_last():
    model, layouts = UVAE((128, 128), width=2), []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, __, y: layouts.append(y.stride(1) == 1 or y.shape[1] == 1))
    model(torch.rand(2, 1, 128, 128))
    assert layouts == [True] * 27  # three more are not called as layers, and their successors show it


def test_losses_equal_torchs():
    mean, log_var = torch.randn(2, 3, 4)
    expected = torch.distributions.kl_divergence(Normal(mean, (log_var / 2).exp()), Normal(0, 1)).sum(1)
    torch.testing.assert_close(kl_divergence(mean, log_var), expected)
    logits, masks = torch.randn(3, 1, 4, 5), torch.randint(2, (3, 4, 5))
    two_logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    torch.testing.assert_close(segmentation_loss(logits, masks), segmentation_loss(two_logits, masks))
    expected = F.binary_cross_entropy(logits[:, 0].sigmoid(), masks.float())
    torch.testing.assert_close(segmentation_loss(logits, masks).mean(), expected)


def test_a_confident_mistake_keeps_its_gradient_in_bf16():
    logits = torch.full((1, 1, 1, 1), 20.0, dtype=torch.bfloat16, requires_grad=True)
    segmentation_loss(logits, torch.zeros(1, 1, 1)).backward()
    assert logits.grad == 1


def test_a_mask_of_0_and_255_is_refused():
    with pytest.raises(RuntimeError, match="not 0 and 255"):
        segmentation_loss(torch.zeros(1, 1, 1, 2), torch.tensor([[[0, 255]]]))


def test_dice_by_hand():
    logits = torch.tensor([[1.0, 1, -1, -1], [-1, -1, -1, -1], [1, -1, -1, -1]]).view(3, 1, 1, 4)
    masks = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0]]).view(3, 1, 4)
    assert dice(logits, masks).nan_to_num(-1).tolist() == [2 / 5, -1, -1]  # An empty mask has no Dice.
    three = F.one_hot(torch.tensor([[[1, 2, 2, 0]]])).permute(0, 3, 1, 2).float()
    assert dice(three, torch.tensor([[[1, 2, 0, 0]]])).item() == pytest.approx((1 + 2 / 3) / 2)


def test_a_unit_is_active_if_its_mean_varies_between_images():
    z = torch.tensor([[5.0, -1, 0.01], [5, 1, -0.01]])
    assert count_active_units(None, {"z": z.mean(0), "z_squared": z.square().mean(0)})["active_units"] == 1


def test_folding_the_upsampling_into_the_convolution_changes_nothing():
    torch.manual_seed(0)
    plain, folded = (
        kind(5, 3, torch.nn.Upsample(scale_factor=(4, 4)), 2).double() for kind in (uvae._Block, uvae._FoldedBlock)
    )
    folded.load_state_dict(plain.state_dict())
    x, results = torch.randn(2, 5, 3, 4, dtype=torch.float64, requires_grad=True), []
    for block in (plain, folded):
        results.append((y := block(x), torch.autograd.grad(y.square().sum(), [x, *block.parameters()])))
    assert y.any()
    torch.testing.assert_close(*results, atol=1e-12, rtol=0)


def test_a_single_small_image_has_the_gradients_that_two_copies_of_it_have():
    model = UVAE((32, 32), width=2).double()
    image = torch.rand(1, 1, 32, 32, dtype=torch.float64)
    gradients = [
        torch.autograd.grad(model(image.repeat(copies, 1, 1, 1)).logits.square().mean(), list(model.parameters()))
        for copies in (1, 2)
    ]
    torch.testing.assert_close(*gradients)
