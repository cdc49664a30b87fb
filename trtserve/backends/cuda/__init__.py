"""One small CUDA interface, implemented on cuda-bindings and on pycuda."""
