"""Triton kernels, each beside its plain PyTorch form, which is the CPU path."""
