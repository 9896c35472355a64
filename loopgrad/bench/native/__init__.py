"""For each sequential loop, the scalar loop and its adjoint that one would write by hand.

numba compiles them, so this package needs the `bench` extra.
"""

from loopgrad.bench.native import filters, models, networks, tables

NATIVE = {**models.LOOPS, **networks.LOOPS, **filters.LOOPS, **tables.LOOPS}
