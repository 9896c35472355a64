"""Read a function's syntax, and do what it says to the stand-ins. No user code runs."""
