"""`anyrank check`, on the broken examples, their mended twins, and models that must raise no alarm."""

import re
import textwrap

import pytest
import torch
from jobs import ANYRANK, ROOT, command
from toys import small, zoo_with_quick

from anyrank.arguments import parse_training
from anyrank.checks.recipes.checker import find_faults

EXAMPLES = sorted(file for file in (ROOT / "examples/faults").glob("*.py") if file.stem != "toy")
PREAMBLE = """
import io, random
import numpy as np, snntorch, torch, torchvision
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
import anyrank

def make(model, loss=None, shape=(4,), **more):
    data = torch.utils.data.TensorDataset(torch.rand(12, *shape), torch.arange(12) % 3)
    loss = loss or (lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    return anyrank.Recipe(model=model, train=data, val=data, loss=loss, **more)
"""


def check(*flags):
    return find_faults(parse_training([str(flag) for flag in flags]))


def marked(file):
    """The line and kind of each `# fault:` or `# warning:` comment."""
    lines = enumerate(file.read_text().splitlines(), 1)
    marks = [(number, re.search(r"# (fault|warning): (.*)", line)) for number, line in lines]
    return [(str(file), number, mark[2], mark[1] == "fault") for number, mark in marks if mark]


def located(findings):
    return [(*(each.location or (None, None)), each.kind, each.is_error) for each in findings]


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_flags_the_broken_example_at_its_line_and_passes_its_twin(file):
    assert marked(file)
    assert located(check("--model", f"{file}:broken")) == marked(file)
    assert check("--model", f"{file}:mended") == []


@pytest.mark.parametrize("model", zoo_with_quick("uvae", "hebbian"))
def test_the_zoo_passes_with_its_augmentations(model):
    assert check(*small(model)) == []


def test_the_zoo_is_really_checked(monkeypatch):
    monkeypatch.setattr("anyrank.data.augment._centres", lambda count, like: torch.arange(count) / count)
    assert {each.kind for each in check(*small("uvae"))} == {"made on the CPU"}


def in_forward(line, setup="pass"):
    return f"""
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            {setup}
        def forward(self, x):
            {line}
            return super().forward(x)
    def recipe(): return make(Net())
    """


def with_first_state(layer, arguments):
    return in_forward(f"self.rnn({arguments})  # fault: made on the CPU", f"self.rnn = nn.{layer}(4, 2)")


def loading(line, saved_on="cuda:0"):
    """A recipe that runs `line`, in which `file` holds a tensor that was saved from the device `saved_on`."""
    return f"""
    from unittest.mock import patch
    def recipe():
        file = io.BytesIO()
        with patch("torch.serialization.location_tag", lambda storage: "{saved_on}"):
            torch.save(torch.ones(3), file)
        file.seek(0)
        bias = {line}
        model = nn.Linear(4, 3)
        model.load_state_dict(dict(bias=bias), strict=False)
        return make(model)
    """


def in_loss(line, imports="pass"):
    return f"""
    {imports}
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)
    def loss(model, batch):
        y = model(batch[0])
        {line}
        return y.square().sum(1)
    def recipe(): return make(nn.Linear(4, 3), loss)
    """


CASES = {
    "modules that never run": in_forward(
        "x = self.chosen(x)", "self.choices = dict(a=nn.PReLU(), b=nn.Linear(4, 4)); self.chosen = self.choices['a']"
    ),
    "a dict of modules of which one runs": in_forward(
        "x = self.choices['b'](x)", "self.choices = dict(a=nn.PReLU(), b=nn.Linear(4, 4))  # fault: unregistered"
    ),
    "a list of parameters": in_forward(
        "x = x * self.scales[0]", "self.scales = [nn.Parameter(torch.ones(4))]  # fault: unregistered"
    ),
    "questions about the card": in_forward(
        "torch.cuda.reset_peak_memory_stats(); torch.cuda.max_memory_allocated(x.device); torch.cuda.mem_get_info()",
        "assert torch.cuda.get_device_properties(0).total_memory and torch.cuda.is_bf16_supported()",
    ),
    "events and streams": in_forward(
        "with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range('a'): torch.cuda.Event(True).record()"
    ),
    "a generator beside the input": in_forward(
        "x = x + torch.rand(4, device=x.device, generator=torch.Generator(x.device).manual_seed(0))"
    ),
    "selecting the input's gpu": in_forward("with torch.cuda.device(x.device): torch.cuda.empty_cache()"),
    "loading onto the input's gpu": in_forward(
        "x = x + torch.load(__file__ + '.pt', map_location=x.device)", "torch.save(torch.ones(4), __file__ + '.pt')"
    ),
    "the gpu of a tensor": in_forward("with torch.cuda.device_of(x): assert torch.cuda.Stream().device == x.device"),
    "selecting gpu 0": in_forward("with torch.cuda.device(0): pass  # fault: hard-coded device"),
    "an lstm's first state": with_first_state(
        "LSTM", "x[None], (x.new_zeros(1, len(x), 2), torch.zeros(1, len(x), 2))"
    ),
    "a gru's first state": with_first_state("GRU", "x[None], torch.zeros(1, len(x), 2)"),
    "a packed rnn's first state": with_first_state(
        "RNN", "nn.utils.rnn.pack_padded_sequence(x[None], [1] * len(x)), torch.zeros(1, len(x), 2)"
    ),
    "an lstm cell's first state": with_first_state("LSTMCell", "x, (torch.zeros(len(x), 2),) * 2"),
    "a gru cell's first state": with_first_state("GRUCell", "x, torch.zeros(len(x), 2)"),
    "an rnn cell's first state": with_first_state("RNNCell", "x, torch.zeros(len(x), 2)"),
    "a first state beside the input": in_forward(
        "self.rnn(x[None]); self.rnn(x[None], x.new_zeros(1, len(x), 2))", "self.rnn = nn.GRU(4, 2)"
    ),
    "loaded where it was saved": loading("torch.load(file)  # fault: hard-coded device"),
    "loaded by a library": loading("torch.storage._load_from_bytes(file.read())  # fault: hard-coded device"),
    "mapped to another gpu": loading("torch.load(file, {'cuda:0': 'cuda:1'})  # fault: hard-coded device"),
    "mapped to the cpu": loading("torch.load(file, map_location='cpu')"),
    "mapped by a function": loading("torch.load(file, map_location=lambda storage, _: storage)"),
    "saved from the cpu": loading("torch.load(file)", saved_on="cpu"),
    "all_reduce": in_loss("dist.all_reduce(y)  # fault: process group"),
    "all_reduce of a subclass": in_loss("dist.all_reduce(y.as_subclass(Tagged))  # fault: process group"),
    "all_gather if there are ranks": in_loss(
        "if is_initialized() and dist.get_world_size() > 1: all_gather([y, y], y)",
        "from torch.distributed import all_gather, is_initialized",
    ),
    "a collective with a gradient": in_loss(
        "all_gather(y)  # fault: process group", "from torch.distributed.nn.functional import all_gather"
    ),
    "a collective without tensors": in_loss("dist.barrier()  # fault: process group"),
    "the rank without a group": in_loss("dist.get_rank()  # fault: process group"),
    "the rank if there is a group": in_loss("dist.is_initialized() and dist.get_rank()"),
    "ddp if there is a group": """
    def recipe():
        model = nn.Linear(4, 3)
        return make(nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model)
    """,
    "resnet": "def recipe(): return make(torchvision.models.resnet18(num_classes=3), shape=(3, 32, 32))",
    "vit": """
    def recipe():
        vit = torchvision.models.VisionTransformer(16, 8, 2, 2, 8, 16, dropout=0.1, attention_dropout=0.1)
        return make(vit, shape=(3, 16, 16))
    """,
    "stochastic depth": "def recipe(): return make(torchvision.models.efficientnet_b0(), shape=(3, 32, 32))",
    "packed lstm": """
    def loss(model, batch):
        lengths = (batch[1] + 1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(batch[0], lengths, batch_first=True, enforce_sorted=False)
        padded, _ = nn.utils.rnn.pad_packed_sequence(model(packed)[0], batch_first=True)
        return padded.sum((1, 2))
    def recipe(): return make(nn.LSTM(4, 3, batch_first=True), loss, shape=(5, 4))
    """,
    "snntorch": """
    from snntorch import functional, utils
    def loss(net, batch):
        utils.reset(net)
        return functional.mse_count_loss()(torch.stack([net(5 * batch[0]) for _ in range(4)]), batch[1])
    def recipe(): return make(nn.Sequential(nn.Linear(4, 3), snntorch.Leaky(0.9, init_hidden=True)), loss)
    """,
    "spectral norm and lazy": """
    def recipe():
        return make(nn.Sequential(nn.LazyLinear(4), nn.utils.spectral_norm(nn.Linear(4, 3))))
    """,
    "what cuda allows": in_forward("x = x[:, torch.arange(4)] * torch.tensor(2.0); x[:, :2] = torch.ones(2)"),
    "checkpoint": in_forward("x = torch.utils.checkpoint.checkpoint(torch.sin, x + self.bias[0], use_reentrant=False)"),
    "one draw for the batch": in_forward("x = x * torch.rand(()).item() * random.random() * np.random.rand()"),
    "own rank's device": in_forward("x = x + torch.ones(4).to(torch.cuda.current_device()).type_as(x)"),
    "bce outside autocast": in_forward(
        "with torch.autocast('cuda', enabled=False): x = F.binary_cross_entropy(x, x, reduction='none')"
    ),
    "bare cuda": in_forward("x = x + torch.ones(4).cuda()  # warning: named device"),
    "legacy type": in_forward("x = x + torch.cuda.FloatTensor(4).zero_()  # warning: named device"),
    "back to the cpu": in_forward("x = x.type(torch.FloatTensor)  # fault: made on the CPU"),
    "from numpy": in_forward("x = x + torch.from_numpy(np.ones(4)).float()  # fault: made on the CPU"),
    "size from the gpu": in_forward("x = x + torch.arange((x[0] > -1).sum())  # fault: made on the CPU"),
    "to numpy": in_forward("x.numpy()  # fault: needs the CPU"),
    "chosen at import": in_forward("x = x.to(DEVICE)  # fault: hard-coded device")
    + "DEVICE = 'cuda:0' if torch.cuda.is_available() else 'cpu'",
    "set_device": in_forward("pass", "torch.cuda.set_device(0)  # fault: hard-coded device"),
    "parameter moved away": in_forward(
        "x = x * self.p", "self.p = nn.Parameter(torch.ones(4)).cuda()  # fault: plain attribute"
    ),
    "unused attribute": in_forward("pass", "self.grid = torch.ones(4)  # warning: plain attribute"),
    "counter": in_forward("self.step += 1; x = x * self.step", "self.step = 0"),
    "counter in a buffer": in_forward(
        "self.n += 1; x = x * self.n.item()", "self.register_buffer('n', torch.tensor(0))"
    ),
    "hebbian in forward": in_forward(
        "self.weight.data += x.mean()\n            x = 0 * x; return x[:, :3] + self.bias"
    ),
    "keyed for you": in_forward("x = x + torch.randn_like(x)  # warning: randomness"),
    "own generator": in_forward(
        "x = x + x.new_tensor(self.g.normal(size=x.shape))",
        "self.g = np.random.default_rng(0)",
    ),
    "noise from the system": in_forward(
        "x = x + x.new_tensor(np.random.default_rng().normal(size=x.shape))  # fault: randomness or state"
    ),
    "fixed batch size": in_forward("x = x.view(32, 4)  # fault: crash"),
    "in a custom backward": """
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return (x > 0).float()
        @staticmethod
        def backward(ctx, grad): return grad * torch.ones(3).cuda(0)  # fault: hard-coded device
    def recipe(): return make(nn.Linear(4, 3), lambda model, batch: Spike.apply(model(batch[0])))
    """,
    "made in a custom backward": """
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()
        @staticmethod
        def backward(ctx, grad):
            grad = grad * torch.ones(3, device=grad.device) * ctx.saved_tensors[0]
            return torch.max(torch.zeros(grad.shape), grad)  # fault: made on the CPU
    def recipe(): return make(nn.Linear(4, 3), lambda model, batch: Spike.apply(model(batch[0])))
    """,
    "behind a rare coin flip": in_forward("x = x + x.flip(0) if random.random() < 0.15 else x"),
    "faint": in_forward("x = x + 1e-6 * x.sum(0)"),
    "a rare class's weight": """
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], batch[0].new_tensor([1, 1, 1, 20]))
    def recipe(): return make(nn.Linear(4, 4), loss)
    """,
    "a layer's own statistics": in_forward(
        "self.norm(x[:, None])", "self.norm = nn.InstanceNorm1d(1, track_running_stats=True)"
    ),
    "random collate": """
    def collate(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return inputs * torch.rand_like(inputs), labels
    def recipe(): return make(nn.Linear(4, 3), collate=collate)
    """,
    "a parser at the top": """
    import argparse
    arguments = argparse.ArgumentParser().parse_args()
    def recipe(): return make(nn.Linear(4, 3))
    """,
    "summed loss": """
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")
    def recipe(): return make(nn.Linear(4, 3), loss)
    """,
    "data kept on the gpu": """
    def recipe():
        inputs = torch.rand(9, 4).cuda()  # fault: data on a GPU
        return anyrank.Recipe(model=nn.Linear(4, 1), train=(inputs,), loss=lambda model, batch: model(batch[0]))
    """,
    "a dataset's own generator": """
    class Noise:
        generator = np.random.default_rng(0)
        def __len__(self): return 9
        def __getitem__(self, index):  # fault: randomness
            return torch.tensor(self.generator.normal(size=4)).float()
    def recipe(): return anyrank.Recipe(model=nn.Linear(4, 1), train=Noise(), loss=lambda model, x: model(x))
    """,
    "unmasked padding": """
    def loss(model, x):
        return model(x).square().mean(1)
    def recipe():
        pad = lambda samples: nn.utils.rnn.pad_sequence(samples, batch_first=True)
        sequences = [torch.rand(n, 4) for n in range(1, 9)]
        return anyrank.Recipe(model=nn.Linear(4, 1), train=sequences, loss=loss, collate=pad)
    """,
}


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.slow] * (c == "stochastic depth")) for c in CASES])
def test_finds_exactly_the_marked_lines(case, tmp_path):
    (file := tmp_path / "case.py").write_text(PREAMBLE + textwrap.dedent(CASES[case]))
    findings = check("--model", file)
    assert located(findings) == marked(file), findings
    assert torch.cuda.device_count() < 64
    assert not torch.is_autocast_enabled("cuda")


@pytest.mark.slow
def test_a_collective_on_monai_tensors_is_blamed_on_the_user(tmp_path):
    pytest.importorskip("monai")
    text = in_loss("dist.all_reduce(MetaTensor(y))  # fault: process group", "from monai.data import MetaTensor")
    file = tmp_path / "case.py"
    file.write_text(PREAMBLE + textwrap.dedent(text))
    findings = check("--model", file)
    assert located(findings) == marked(file)


@pytest.mark.long
@pytest.mark.parametrize("model", ["resnet50", "vit_b_16"])
def test_no_false_alarm_at_full_size(model, tmp_path):
    text = f"def recipe(): return make(torchvision.models.{model}(), shape=(3, 224, 224))"
    (file := tmp_path / "case.py").write_text(PREAMBLE + text)
    assert check("--model", file) == []


def test_the_command_gives_line_error_and_fix_and_its_status():
    broken, mended = (
        command(*ANYRANK, "check", f"examples/faults/loss_on_gpu_0.py:{name}") for name in ("broken", "mended")
    )
    said = " ".join(broken.wait(1).output.split())
    assert "examples/faults/loss_on_gpu_0.py:11: error: hard-coded device > labels = labels.cuda(0)" in said
    assert "Expected all tensors to be on the same device" in said
    assert "Fix: " in said
    assert mended.wait(0).output == "No faults found.\n"
