"""Two simulated GPUs under torch's real CUDA build. docs/contributing/simulated-gpu.md says what they can show.

    runtime.c       stands in for the CUDA runtime. Device memory is host memory, and no kernel can be launched.
    kernels.py      replaces each of torch's CUDA kernels with its CPU twin, which works on the same memory.
    cuda_only.py    has formulas for the kernels without such a twin.
    nccl.py         lets gloo play NCCL, with NCCL's demands.
    counts.py       counts what decides speed on a real card.
    environment.py  compiles the runtime, and gives the variables that put all this into a new process.

To run any command on them:

    PYTHONPATH=tests python -m simulated_gpu accelerate launch --multi_gpu train.py --model uvae
"""
