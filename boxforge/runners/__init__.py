"""Runs an original, a converted model or an engine, each behind one interface.

`runner` has the interface, `cpu` and `engine` its kinds, and `opening` picks one for a file.
`loaded` is `boxforge.load`. Import them by name, so that a model needs nothing of TensorRT.
"""
