"""The state of one attempt: the proxies, their memory, and the iterations that are running.

Reads, writes and arithmetic on ids come in, and a `Log` goes out.
"""
