"""What both front ends speak in: values, calls of ATen ops and of our own primitives, and graphs."""
