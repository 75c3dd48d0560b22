"""`anyrank export`."""

import json

import pytest
import snntorch
import torch
from using_runs import anyrank_, best_model_and_recipe


@pytest.mark.parametrize("model", ["hebbian", *(pytest.param(m, marks=pytest.mark.slow) for m in ("uvae", "barlow"))])
def test_onnx_gives_the_models_outputs(model, run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    anyrank_("export", run(model), "--out", file := tmp_path / "net.onnx")
    net, recipe = best_model_and_recipe(run(model))
    inputs, session = torch.stack([recipe.test[n][0] for n in range(5)]), onnxruntime.InferenceSession(file)
    expected = net(inputs.double())
    actual = torch.from_numpy(session.run(None, {"inputs": inputs.numpy()})[0])
    torch.testing.assert_close(actual, getattr(expected, "logits", expected).float(), atol=1e-4, rtol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["shape"]) == list(inputs.shape[1:])


def test_an_exported_snn_runs_as_the_sequential_that_is_printed(run, tmp_path):
    output = anyrank_("export", run("snn"), "--out", file := tmp_path / "net.pt")
    plain = eval(output[output.index("nn.Sequential") :], {"nn": torch.nn, "snntorch": snntorch})
    plain.load_state_dict(torch.load(file, weights_only=True))
    net, recipe = best_model_and_recipe(run("snn"))
    frames = net.float().frames(recipe.test[0][0][None], 6)
    assert net(frames).any()
    assert torch.equal(torch.stack([plain(frame) for frame in frames.unbind(1)]), net(frames))
