"""Pretend GPUs, for recipes and scripts alike: `devices.py` follows the tensors, and `cuda.py` answers as CUDA."""
