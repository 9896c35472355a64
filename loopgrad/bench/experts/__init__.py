"""For each loop in `loops/`, a size that people train on and the torch that an expert would write.

Beside each form `f`, which has its loop's name and arguments, stands `f_inputs()`.
"""

from loopgrad.bench.experts import images, points, sequences
from loopgrad.bench.loops import cases_in

EXPERTS = cases_in(images, points, sequences)
