"""Checking a real GPU.

`make check-gpu` takes at most ten minutes, needs no network, and writes gpu-report.md, or
REPORT=path. It runs the GPU tests of serving and training. It reports each family's parity with the
CPU, and a DINOv2 model's throughput, latency and memory with each option on and off. TensorRT is
included if it is installed. It fails if a test does, if an option falls back, or if the server
misses one of these targets:

    decoded images a second, against ONNX Runtime alone at its best batch size    at least 0.9
    JPEGs a second, against what the cores can decode                             at least 0.9
    the median time for one photo, against one bare run                           at most 1.5
    an explanation's time, against the label alone                                at most 1.02

For a machine that has PyTorch, timm, scikit-learn, onnx, aiohttp, uvloop, rich and pytest-xdist but
no package index, first run `make pack-gpu` elsewhere, and copy .gpu-kit/ with the checkout. It
holds the other wheels, and an ONNX Runtime cut down to one GPU architecture, without TensorRT. The
defaults suit Python 3.12 and an H100. For others, give
PACK_FLAGS='--python 3.11 --architecture 80'.
"""
