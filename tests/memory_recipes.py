"""Recipes whose memory is estimated. Their samples are made when they are asked for, so a split can have any length."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from anyrank import CoupledLoss, Recipe


class Noise(Dataset):
    def __init__(self, length, *shape):
        self.length = length
        self.shape = shape

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.randn(self.shape), index % 10


class Texts(Dataset):
    """The sample `long_one` has `tokens` tokens, and the others have up to `usual`."""

    def __init__(self, length, tokens, usual, long_one=5):
        self.lengths = [tokens if index == long_one else usual - index % (usual // 2) for index in range(length)]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.randint(1, 1000, (self.lengths[index],))


class TextStream(IterableDataset):
    def __init__(self, texts):
        self.texts = texts

    def __iter__(self):
        return (self.texts[index] for index in range(len(self.texts)))


def pad(texts):
    return nn.utils.rnn.pad_sequence(texts, batch_first=True)


def classify(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels, reduction="none")


def predict_next_tokens(model, tokens):
    """The transformer sees the last token of all but the longest texts, so each rank runs this on the whole batch."""
    logits = model(tokens[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def resnet(size: int = 64, samples: int = 100_000):
    from torchvision.models import resnet18

    train, val = (Noise(length, 3, size, size) for length in (samples, min(samples, 32)))
    return Recipe(model=resnet18(num_classes=10), train=train, val=val, loss=classify)


class Transformer(nn.Module):
    def __init__(self, width, depth, dropout):
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.head = nn.Linear(width, 1000)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0))


def transformer(
    width: int = 128, depth: int = 2, tokens: int = 96, dropout: float = 0.0, samples: int = 128, stream: bool = False
):
    train = Texts(samples, tokens, usual=32)
    return Recipe(
        model=Transformer(width, depth, dropout),
        train=TextStream(train) if stream else train,
        val=Texts(8, 32, usual=32),
        loss=predict_next_tokens,
        collate=pad,
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1000, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 1000)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def lstm():
    return Recipe(model=Recurrent(), train=Texts(256, 40, usual=32), loss=predict_next_tokens, collate=pad)


def make_mlp(width, depth, *, has_batch_norm=False):
    def block():
        return nn.Sequential(nn.Linear(width, width), *[nn.BatchNorm1d(width)] * has_batch_norm, nn.GELU())

    return nn.Sequential(*(block() for _ in range(depth)), nn.Linear(width, 10))


def mlp(width: int = 256, depth: int = 4, batch_norm: bool = False, samples: int = 100_000, frozen: bool = False):
    print("A recipe may print.")
    model = make_mlp(width, depth, has_batch_norm=batch_norm)
    model[:-1].requires_grad_(not frozen)
    return Recipe(model=model, train=Noise(samples, width), loss=classify)


class Overwriting(nn.Module):
    """It changes its input, so it cannot be recomputed."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.GELU())

    def forward(self, x):
        return self.layers(x.add_(1))


def overwriting():
    def loss(blocks, batch):
        x = batch[0].clone()
        for block in blocks:
            x = block(x=x)
        return x.square().mean(1)

    return Recipe(model=nn.ModuleList(Overwriting() for _ in range(8)), train=Noise(100_000, 256), loss=loss)


def volumes(size: int = 32, batch_norm: bool = False, samples: int = 1000):
    def block(channels):
        return nn.Sequential(nn.Conv3d(channels, 8, 3, padding=1), *[nn.BatchNorm3d(8)] * batch_norm, nn.GELU())

    model = nn.Sequential(
        block(1), *(block(8) for _ in range(3)), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 10)
    )
    return Recipe(model=model, train=Noise(samples, 1, size, size, size), loss=classify)


def contrastive(declared: bool = False, samples: int = 100_000):
    """The loss has a matrix of all pairs of samples in the global batch."""

    def embed(model, batch):
        return model(batch[0])

    def combine(_model, embeddings):
        labels = torch.arange(len(embeddings), device=embeddings.device)
        return F.cross_entropy(embeddings @ embeddings.T, labels)

    def loss(model, batch):
        return combine(model, embed(model, batch))

    coupled = CoupledLoss(embed=embed, combine=combine)
    return Recipe(model=make_mlp(64, 2), train=Noise(samples, 64), loss=coupled if declared else loss)


class Experts(nn.Module):
    """Each row goes to one of four experts, and a last layer runs only if the outputs are small."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(256, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 10)) for _ in range(4)
        )
        self.extra = nn.Sequential(nn.Linear(10, 2048), nn.GELU(), nn.Linear(2048, 10))

    def forward(self, inputs):
        weights, choices = self.router(inputs).softmax(1).max(1)
        outputs = inputs.new_zeros(len(inputs), 10)
        for number, expert in enumerate(self.experts):
            is_chosen = choices == number
            if is_chosen.any():
                outputs[is_chosen] = (expert(inputs[is_chosen]) * weights[is_chosen, None]).float()
        return self.extra(outputs) if outputs.abs().max().item() < 100 else outputs


def experts(samples: int = 100_000):
    return Recipe(model=Experts(), train=Noise(samples, 256), loss=classify)


def timm_model(name: str = "convnext_atto"):
    import timm

    model = timm.create_model(name, num_classes=10, drop_path_rate=0.1)
    return Recipe(model=model, train=Noise(64, 3, 96, 96), val=Noise(16, 3, 96, 96), loss=classify)


def converging():
    def loss(model, batch):
        hidden = model[0](batch[0])
        while hidden.abs().max() > 0.01:
            hidden = hidden / 2
        return classify(model[1:], (hidden, batch[1]))

    return Recipe(model=make_mlp(256, 2), train=Noise(1000, 256), loss=loss)


def broken():
    return Recipe(model=nn.Linear(3, 10), train=Noise(100, 4), loss=classify)


def trimmed_text():
    lengths = torch.randint(5, 20, (500, 1))
    lengths[123] = 400
    tokens = torch.randint(1, 1000, (500, 400)) * (torch.arange(400) < lengths)

    def loss(model, batch):
        trimmed = batch[0][:, : int((batch[0] > 0).sum(1).max())]
        return F.cross_entropy(model(trimmed).transpose(1, 2), trimmed, ignore_index=0)

    model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 1000))
    return Recipe(model=model, train=torch.utils.data.TensorDataset(tokens), loss=loss)
