"""Run the rewritten function: its loops as lanes, and its branches under masks where they allow.

A function and a call come in, and a `Trace` goes out.
"""
