"""A plan and a call's state come in, and the call's results and writes go out."""
