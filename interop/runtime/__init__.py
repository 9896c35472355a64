"""Compile and run. A lowered function and tensors come in, and tensors on XLA's memory go out."""
