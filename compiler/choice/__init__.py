"""Compiled or plain? A call of a loop comes in, and goes the way that is right and faster.

`judge.py` is the place to start. The other modules cache, make, check and time the plans for it.
"""
