"""A log with views and writes comes in, and a graph of values that never change goes out."""
