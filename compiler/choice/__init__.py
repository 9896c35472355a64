"""Compiled or plain? A call comes in and its result goes out, by the way that is right and faster.

This folder caches the plans, checks each against the plain function, and times both.
"""
