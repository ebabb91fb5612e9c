"""Times the CUDA kernels beside a copy and PyTorch. Run tools/check_gpu.py."""
