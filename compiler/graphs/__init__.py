"""A compiled function inside torch's graphs: one node if compiled, and plain if exported."""
