"""Speed up the slow path of transformers' Mamba with one line.

    python examples/mamba.py

Without its CUDA extension, each Mamba layer steps through time in a Python loop. Two copies of a
small model, one of them compiled, learn to count from the same batches. Nothing is downloaded.
"""

import copy
import statistics
import time

import torch
from torch import Tensor, nn
from transformers import MambaConfig, MambaForCausalLM

import loopgrad as lg

TOKENS, BATCH, LENGTH, STEPS = 64, 4, 256, 12


def train(model: nn.Module, batches: list[Tensor]) -> tuple[list[float], float]:
    """Each step's loss, and the median time of a step."""
    optimizer, losses, seconds = torch.optim.Adam(model.parameters(), lr=3e-3), [], []
    for ids in batches:
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> None:
    torch.manual_seed(0)
    config = MambaConfig(vocab_size=TOKENS, hidden_size=64, num_hidden_layers=2)
    plain = MambaForCausalLM(config).train()
    starts = torch.randint(TOKENS, (STEPS, BATCH, 1))
    batches = list((starts + torch.arange(LENGTH)) % TOKENS)

    compiled = lg.compile(copy.deepcopy(plain))  # This is the line.

    (theirs, slow), (ours, quick) = train(plain, batches), train(compiled, batches)
    for step, (a, b) in enumerate(zip(theirs, ours, strict=True)):
        print(f"step {step:2}: loss {a:.5f} plain, {b:.5f} compiled")
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    print(
        f"The losses match. A step takes {1e3 * slow:.0f} ms plain, {1e3 * quick:.0f} ms compiled."
    )


if __name__ == "__main__":
    main()
