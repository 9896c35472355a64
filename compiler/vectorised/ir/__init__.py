"""What the passes hand on: statements over axes, and the formulas of their indices."""
