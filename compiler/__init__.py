"""The decorator. A user's function comes in, and goes out as one that is compiled if it can be."""
