"""Tools for the GPU path, which are not installed: `make gpu-audit` and `make card`."""
