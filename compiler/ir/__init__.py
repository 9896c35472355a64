"""What both front ends share: values, calls of ATen ops and of our own primitives, and graphs."""
