"""Builds a model of head maps in TensorRT-RTX, for a range of batches and grids.

Run it with POLYGRAPHY_USE_TENSORRT_RTX=1: `python -m tests.support.rtx_build MODEL`.
"""

import sys

from polygraphy.backend import trt as backend
from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

if __name__ == "__main__":
    builder, network, parser = backend.network_from_onnx_path(sys.argv[1], strongly_typed=True)
    profile = backend.Profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        sizes = [(1, 2, 3), (1, 20, 20), (4, 48, 64)]
        profile.add(tensor.name, *[(batch, tensor.shape[1], *grid) for batch, *grid in sizes])
    config = CreateConfigRTX(compute_capabilities=[(8, 9)], profiles=[profile])
    assert backend.engine_bytes_from_network((builder, network, parser), config).nbytes > 0
