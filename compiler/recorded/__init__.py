"""The recorder: a function of whole tensors comes in, and a plan that replays it goes out.

The function is run for real, and its ATen calls are logged. Those that repeat are folded into
loops, which XLA runs. The rest is replayed in torch.
"""
