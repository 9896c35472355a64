"""The few things that can be done to proxies: compute, move and index.

Proxies come in and go out. On the way, arithmetic adds events to the log.
"""
