"""Code that autograd cannot see into. A NumPy function and its VJP come in, and an op goes out."""

from loopgrad.interop.foreign.op import foreign as foreign  # Released pickles name it here.
