"""The maths in plain PyTorch: the oracle for every backend."""
