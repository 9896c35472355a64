"""A function and its arguments come in. Out goes a `State`: all that the function can read.

Its key says whether an earlier plan still fits. `effects` undoes and repeats changes to it.
"""
