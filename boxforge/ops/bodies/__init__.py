"""The ops in standard ONNX operators. Sizes and choices are written into a body, since TensorRT
needs them as constants. Thresholds and the head's coding refer to the calling node's attributes.
"""
