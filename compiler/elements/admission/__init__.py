"""What may a trace run? A call, lookup or write of the user's comes in.

It goes out checked, or the function is refused, because a compiled call could not repeat it.
"""
