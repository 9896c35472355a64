"""How the scans of both front ends are lowered for a GPU, where each step costs launches."""
