"""A JAX function and its inputs' shapes come in. A `Kernel` goes out, which can be run or derived."""
