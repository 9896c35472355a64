"""Torch and NumPy by name. A call on proxies comes in, and goes out as traced operations."""
