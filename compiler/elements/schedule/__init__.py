"""A `Log` comes in. Out goes a `Program`, whose size does not grow with the trip counts."""
