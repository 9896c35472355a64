"""A scan's body comes in as a jaxpr, and goes out as one native kernel with the time loop inside.

`scan.py` calls the passes in their order, and `tasks.py` does so for a loop of independent steps. A
kernel has no derivative, so it is made after autodiff.
"""
