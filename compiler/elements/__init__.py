"""The element tracer. A function and the `State` of a call come in, and a `Plan` goes out.

It runs the user's Python on proxies, and numbers every scalar. `docs/architecture.md` follows one
loop through the folders below.
"""
