"""Train a spiking network on sequences of different lengths, with and without one added line.

    python examples/spiking_words.py

Each "word" is a noisy sweep over 32 channels, spoken at a speed of its own. A batch is padded to
its longest word, so nearly every step has a new length, and an epoch's last batch is short. The
times are those of the whole job, with validation and compiling. Run it twice to see the cache work.
"""

import copy
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import loopgrad as lg

WORDS, CHANNELS, NEURONS, BATCH, EPOCHS = 6, 32, 96, 16, 6

Batch = tuple[Tensor, Tensor, Tensor]  # spikes by time, lengths, and labels


class Fire(torch.autograd.Function):
    """A step function, with the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, margin: Tensor) -> Tensor:
        ctx.save_for_backward(margin)
        return (margin > 0).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


class Listener(nn.Module):
    """Leaky integrate-and-fire neurons whose thresholds adapt, read out by their mean rates."""

    def __init__(self) -> None:
        super().__init__()
        self.hear, self.name = nn.Linear(CHANNELS, NEURONS), nn.Linear(NEURONS, WORDS)
        self.leak = nn.Parameter(torch.linspace(0, 3, NEURONS))

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        currents, leak = self.hear(x), self.leak.sigmoid()
        potential = fatigue = torch.zeros_like(currents[0])
        spikes = []
        for t in range(len(currents)):
            potential = leak * potential + currents[t]
            spikes.append(Fire.apply(potential - 1 - fatigue))
            potential = potential * (1 - spikes[-1].detach())
            fatigue = 0.95 * fatigue + 0.05 * spikes[-1]
        is_real = torch.arange(len(x))[:, None] < lengths
        rates = (torch.stack(spikes) * is_real[..., None]).sum(0) / lengths[:, None]
        return self.name(10 * rates)


def batches(count: int) -> list[Batch]:
    found = []
    for labels in torch.randint(WORDS, (count,)).split(BATCH):
        lengths = torch.randint(60, int(torch.randint(120, 400, ())), labels.shape)
        words = []
        for label, length in zip(labels, lengths, strict=True):
            pitch = 2 + 4 * label + torch.linspace(0, 8, length)[:, None]
            chance = 0.05 + 0.3 * torch.exp(-((torch.arange(CHANNELS) - pitch) ** 2) / 4)
            words.append(torch.bernoulli(chance))
        found.append((pad_sequence(words), lengths, labels))
    return found


def train(model: nn.Module, training: list[Batch], validation: list[Batch], epochs: int) -> float:
    """The seconds of the whole job."""
    start, optimizer = time.perf_counter(), torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(epochs):
        for x, lengths, labels in training:
            optimizer.zero_grad()
            F.cross_entropy(model(x, lengths), labels).backward()
            optimizer.step()
        with torch.no_grad():
            hits = [model(x, lengths).argmax(1) == labels for x, lengths, labels in validation]
        print(f"  epoch {epoch}: accuracy {100 * torch.cat(hits).float().mean():.1f}%")
    return time.perf_counter() - start


def main(epochs: int = EPOCHS) -> None:
    torch.manual_seed(0)
    plain, training, validation = Listener(), batches(1000), batches(200)
    torch.optim.Adam(plain.parameters())  # Its first use imports much, for either job.

    compiled = lg.compile(copy.deepcopy(plain))  # This is the line.

    seconds = {}
    for name, model in ("plain", plain), ("compiled", compiled):
        print(name)
        seconds[name] = train(model, training, validation, epochs)
    print(lg.report())
    print(
        "The whole job takes {plain:.1f} s plain, and {compiled:.1f} s compiled.".format(**seconds)
    )


if __name__ == "__main__":
    main()
