"""Between torch and other frameworks. Tensors come in, and differentiable tensors go out.

`import loopgrad` loads `foreign` and `runtime.process`. They import no torch, for JAX users' sake.
"""
