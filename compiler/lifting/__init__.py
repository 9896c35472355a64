"""Loop lifting: a function comes in, and runs as ordinary Python in which each loop is a call.

The rest of the compiler sees only those calls, each of a function that holds one loop.
"""
