"""A pure graph comes in, and goes out with a loop in the place of each run of repeated calls."""
