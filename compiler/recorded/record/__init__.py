"""A function and its arguments come in, and are run on copies. Out goes the log of its calls."""
