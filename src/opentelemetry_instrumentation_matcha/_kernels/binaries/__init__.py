"""This package reads compiled CUDA kernels with NVIDIA's cuobjdump and nvdisasm, which need no GPU.

`reader` leads the way: `containers` finds a file's device code, cuobjdump unpacks it, and `sass` disassembles it.
"""
