"""The vectoriser: it reads the source of each loop's body once, and makes a plan of that.

A loop's variable becomes an axis, so the cost of reading does not follow the trip count, and an
index from data stays a value of the program.
"""
