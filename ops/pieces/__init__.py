"""What the ops are built from: gathers, windows, samplers, and maps with hand-written transposes.

JAX arrays and index tables come in, and JAX arrays go out. No piece knows of any op.
"""
