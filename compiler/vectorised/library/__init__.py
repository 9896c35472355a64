"""The functions and operators of torch, NumPy and Python that the vectoriser knows."""
