"""Calls of ATen ops come in, and JAX goes out, with torch's values and gradients."""
