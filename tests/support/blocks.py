"""Backbone blocks as they are exported unfused: alone, or put into a working detector."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from boxforge.models import copy_of


class Blocks:
    """Builds a graph on the input "x". Each method returns the name of the tensor it makes."""

    def __init__(self, channels=4, seed=0, storage="initializer", prefix="t"):
        self.channels, self.storage, self.prefix = channels, storage, prefix
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights = [], []
        self.inputs = [_info("x", ["batch", channels, "height", "width"])]

    def op(self, kind, *inputs, **fields):
        name = f"{self.prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], f"node_{name}", **fields))
        return name

    def constant(self, values, dtype=np.float32):
        name = f"{self.prefix}_w{len(self.weights)}"
        tensor = numpy_helper.from_array(np.asarray(values, dtype), name)
        if self.storage == "node":
            return self.op("Constant", value=tensor)
        self.weights.append(tensor)
        return self.op("Identity", name) if self.storage == "identity" else name

    def random(self, *shape):
        return self.constant(self.rng.normal(size=shape))

    def conv(self, x, size=3, group=1, bias=True, weight=None, out=None, **fields):
        """Padded to keep the size, unless `pads` or `auto_pad` says otherwise."""
        sizes, out = np.broadcast_to(size, 2), out or self.channels
        if "auto_pad" not in fields:
            fields.setdefault("pads", (sizes // 2 * fields.get("dilations", 1)).tolist() * 2)
        shape = (out, self.channels // group, *sizes)
        weight = weight or self.constant(self.rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5)
        biases = [self.random(out)] if bias else []
        return self.op("Conv", x, weight, *biases, group=group, **fields)

    def norm(self, x, **fields):
        scale, shift, mean = (self.random(self.channels) for _ in range(3))
        variance = self.constant(self.rng.uniform(0.05, 2, self.channels))
        return self.op("BatchNormalization", x, scale, shift, mean, variance, **fields)

    def add(self, first, *rest):
        for name in rest:
            first = self.op("Add", first, name)
        return first

    def repvgg(self, x, **fields):
        convs = [self.norm(self.conv(x, size, bias=False, **fields)) for size in (3, 1)]
        return self.add(*convs, *([] if "strides" in fields else [self.norm(x, epsilon=1e-3)]))

    def pool(self, x, size, **fields):
        sizes = np.broadcast_to(size, 2)
        if "auto_pad" not in fields:
            fields.setdefault("pads", (sizes // 2 * fields.get("dilations", 1)).tolist() * 2)
        return self.op("MaxPool", x, kernel_shape=sizes.tolist(), **fields)

    def spp(self, x, sizes=(5, 9, 13), **fields):
        return self.op("Concat", x, *(self.pool(x, size, **fields) for size in sizes), axis=1)

    def model(self, *outputs, opset=17):
        infos = [_info(name, [None] * 4) for name in outputs]
        graph = helper.make_graph(self.nodes, "blocks", self.inputs, infos, self.weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        )


def _info(name, shape):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def unfused(model, seed=0):
    """The same detector with each padded 3x3 Conv as a RepVGG block, and the number of those."""
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    g, count = Blocks(seed=seed, prefix="unfused"), 0
    for node in model.graph.node:
        fields = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        is_conv = node.op_type == "Conv" and all(name in stored for name in node.input[1:])
        if is_conv and stored[node.input[1]].shape[2:] == (3, 3) and fields.get("pads") == [1] * 4:
            _split_conv(g, node.input[0], fields, *(stored[name] for name in node.input[1:]))
            g.nodes[-1].output[0] = node.output[0]
            count += 1
        else:
            g.nodes.append(node)
    result = copy_of(model)
    read = {name for node in g.nodes for name in node.input}
    del result.graph.node[:], result.graph.initializer[:]
    result.graph.node.extend(g.nodes)
    result.graph.initializer.extend(t for t in model.graph.initializer if t.name in read)
    result.graph.initializer.extend(g.weights)
    return result, count


def _split_conv(g, x, fields, weight, bias=0.0):
    out, inputs = weight.shape[:2]
    shared = {name: fields[name] for name in ("group", "strides") if name in fields}

    def norm(tensor, scale, shift):
        mean, variance = g.rng.normal(0, 0.1, out), g.rng.uniform(0.5, 2, out)
        vectors = scale * np.sqrt(variance + 1e-3), shift + mean * scale, mean, variance
        return g.op("BatchNormalization", tensor, *map(g.constant, vectors), epsilon=1e-3)

    def branch(values, shift):
        scale = g.rng.uniform(0.5, 2, out)
        conv = g.op(
            "Conv",
            x,
            g.constant(values / scale[:, None, None, None]),
            pads=[values.shape[2] // 2] * 4,
            **shared,
        )
        return norm(conv, scale, shift)

    rest, point = weight.astype(np.float64), g.rng.normal(0, weight.std(), (out, inputs, 1, 1))
    rest[..., 1:2, 1:2] -= point
    branches = [branch(point, np.zeros(out))]
    if out == inputs * fields.get("group", 1) and max(fields.get("strides", [1])) == 1:
        scale = g.rng.normal(0, weight.std(), out)
        rest[np.arange(out), np.arange(out) % inputs, 1, 1] -= scale
        branches.append(norm(x, scale, np.zeros(out)))
    g.add(branch(rest, bias), *branches)


def with_parallel_pools(model):
    """The same detector with each SPPF cascade as the parallel pools of SPP."""
    result, made = copy_of(model), {}
    for node in result.graph.node:
        fields = {one.name: one.ints for one in node.attribute}
        if node.op_type == "MaxPool" and max(fields.get("strides") or [1]) == 1:
            source, reach = made.get(node.input[0], (node.input[0], 0))
            reach += fields["kernel_shape"][0] // 2
            node.input[0], made[node.output[0]] = source, (source, reach)
            fields["kernel_shape"][:], fields["pads"][:] = [2 * reach + 1] * 2, [reach] * 4
    return result
