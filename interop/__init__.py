"""The bridge between JAX functions and torch. The public names are in `loopgrad`.

This file and `process` import no torch, so that a JAX user's `import loopgrad` does not.
"""
