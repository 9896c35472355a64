"""Ordered statements come in, and a JAX function goes out."""
