"""A loop comes in, and goes out as a `lax.scan` that torch's autograd can call."""
