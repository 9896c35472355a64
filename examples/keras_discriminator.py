"""Train a torch generator against a Keras discriminator.

    python examples/keras_discriminator.py

The generator learns a tilted cloud of points. Each model is trained by its own framework, and the
generator's only teacher is the gradient that comes back through TensorFlow. It needs the
`tensorflow` extra.
"""

import keras
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import loopgrad as lg

BATCH, STEPS, REPORT_EVERY = 256, 1000, 100
CENTRE, SPREAD = torch.tensor([3.0, -2.0]), torch.tensor([[0.6, 0.4], [0.0, 0.3]])


def real_points() -> Tensor:
    return CENTRE + torch.randn(BATCH, 2) @ SPREAD


def make_discriminator() -> keras.Model:
    hidden = [keras.layers.Dense(32, "silu") for _ in range(2)]
    model = keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-2, 0.5), keras.losses.BinaryCrossentropy(True))
    return model


def main() -> None:
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    generator, discriminator = nn.Linear(2, 2), make_discriminator()
    optimizer = torch.optim.Adam(generator.parameters(), lr=1e-2, betas=(0.5, 0.999))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    judge = lg.from_tensorflow(discriminator)  # It sees each update of the weights.
    is_real, losses = np.repeat([[1.0], [0.0]], BATCH, axis=0), []

    for step in range(1, STEPS + 1):
        fakes = generator(torch.randn(BATCH, 2))
        discriminator.train_on_batch(torch.cat([real_points(), fakes.detach()]).numpy(), is_real)
        loss = F.softplus(-judge(fakes)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % REPORT_EVERY == 0:
            print(f"step {step}: generator's loss {np.mean(losses[-REPORT_EVERY:]):.3f}")

    print(f"A discriminator that can only guess would leave {np.log(2):.3f}")
    print(f"Centre of the fakes: {generator.bias.detach().numpy().round(2)}, real {CENTRE.numpy()}")


if __name__ == "__main__":
    main()
