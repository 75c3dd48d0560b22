"""The kernels give the bits of the plain formula, which stored runs depend on."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anyrank.trainers.batching.rng import fold_in, rand_by_position
from anyrank.trainers.invariance.randomness import noise
from anyrank.trainers.invariance.randomness.noise import NoiseSpec, draw_dropout_mask, overwrite
from anyrank.trainers.invariance.randomness.noise_numba import fill_with_numba
from anyrank.trainers.invariance.randomness.twister_numba import draw_rows

aten = torch.ops.aten


def plain_formula(spec, like):
    keys = fold_in(fold_in(spec.sample_keys, spec.counters[0]), spec.counters[1])
    shape = like.movedim(spec.batch_axis, 0).shape
    rows_per_sample = shape[0] // len(keys) // spec.repeats
    dtype = torch.float64 if like.element_size() == 8 else torch.float32
    uniform = rand_by_position(keys, (spec.repeats, rows_per_sample, *shape[1:]), dtype)
    return uniform.transpose(0, 1).reshape(shape).movedim(0, spec.batch_axis)


@st.composite
def tensors_and_specs(draw):
    """The tensor has any order of axes in memory, and may be a part of a larger one."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 19]), min_size=1, max_size=4))
    axis = draw(st.integers(0, len(shape) - 1))
    samples, repeats = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    shape[axis] *= samples * repeats
    layout = draw(st.permutations(range(len(shape))))
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    margin = draw(st.integers(0, 1))
    whole = torch.empty_permuted([size + margin for size in shape], layout, dtype=dtype).fill_(7)
    keys = fold_in(draw(st.integers(0, 99)), torch.arange(samples))
    spec = NoiseSpec(keys, (~draw(st.integers(0, 9)), draw(st.integers(1, 9))), axis, repeats)
    return whole, whole[(slice(margin, None),) * len(shape)], spec


@pytest.mark.parametrize("fill", [fill_with_numba, noise.fill_with_numpy, noise.fill_with_torch])
@given(case=tensors_and_specs(), p=st.floats(0.01, 0.99))
def test_masks_and_noise_equal_the_plain_formula(fill, case, p):
    whole, x, spec = case
    uniform = plain_formula(spec, x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noise, "_fastest_way_to_fill", lambda _output: fill)
        output, mask = draw_dropout_mask(spec, aten.native_dropout.default, (x, p, True))
        assert torch.equal(mask, uniform < 1 - p)
        assert torch.equal(output, x * mask / (1 - p))

        assert draw_dropout_mask(spec, aten.bernoulli_.float, (x, p)) is x
        assert torch.equal(x, (uniform < p).to(x.dtype))

        overwrite(x, spec, aten.uniform_.default, (x,), {})
        assert torch.equal(x, uniform.to(x.dtype))
    assert (whole == 7).sum() == whole.numel() - x.numel()


@given(st.integers(0, 700), st.integers(1, 3), st.integers(0, 700), st.integers(1, 700), st.integers(0, 700))
def test_some_rows_of_a_mask_are_torchs_and_leave_its_generator_where_torch_does(start, outer, before, own, after):
    results = []
    for is_torch in (True, False):
        torch.manual_seed(start)
        torch.rand(start)  # An odd number of words puts a value on both sides of a renewal.
        if is_torch:
            mask = (torch.rand(outer, before + own + after, dtype=torch.float64) < 0.3)[:, before : before + own]
        else:
            draw_rows(mask := torch.empty(outer, own), 0.3, before, after)
        results.append((mask.bool(), torch.rand(700)))
    assert all(map(torch.equal, *results))
