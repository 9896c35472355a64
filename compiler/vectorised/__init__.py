"""The vectoriser: a function comes in, and each of its loop bodies is read once.

A loop's variable becomes an axis, so no scalar is numbered, and an index from data stays a value
of the program. What it does not know raises `Unfit`, and is left to the element tracer.
"""
