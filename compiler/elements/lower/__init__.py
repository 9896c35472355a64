"""A `Program` comes in, and a JAX function goes out, with the cheapest read for each table."""
