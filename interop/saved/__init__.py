"""Saved activations. A tensor that autograd saves comes in, and a smaller form of it is kept."""

# Released pickles name it here.
from loopgrad.interop.saved.store import saved_activations as saved_activations
