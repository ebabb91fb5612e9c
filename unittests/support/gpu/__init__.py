"""Drives kernels/gpu through the module `harness`, which is built for a GPU or for the emulator."""
