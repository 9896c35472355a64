"""A Python function comes in, and goes out with a hook at each call, loop, branch and write."""
