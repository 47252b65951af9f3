"""Turns a graph's features into fp16, and leaves its coordinates and scores in fp32.

Convolutions and products start a stretch in fp16, and the steps between them continue it. Heads and the placing of
deformable attention's samples end it, so nothing that is computed from a box is ever rounded.
"""

import ast
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

_PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
_BETWEEN = {
    *("Add", "Mul", "Div", "Relu", "Sigmoid", "Erf", "Gelu", "Softmax", "LayerNormalization", "MaxPool", "AveragePool"),
    *("Reshape", "Transpose", "Concat", "Split", "Slice", "Squeeze", "Unsqueeze", "Identity", "Resize", "Pad"),
}
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LARGEST = 6e4  # a mask's "minus infinity" stays finite


def to_half(graph: Any, heads: Collection[str], samplers: Collection[str]) -> None:
    """Convert the graph's feature layers to fp16 in place.

    `heads` and `samplers` are module paths. All inside `heads` stays in fp32, and of `samplers` all but their
    projections.
    """
    casts: dict[tuple[Any, Any], Any] = {}
    rounded: set[Any] = set()

    def as_type(value: Any, dtype: Any, reader: Any) -> Any:
        if (value, dtype) not in casts:
            name = f"{value.name}_{dtype.short_name()}"
            if value.const_value is not None:
                numbers = value.const_value.numpy().clip(-_LARGEST, _LARGEST).astype(np.float16)
                cast = ir.Value(name=name, const_value=ir.tensor(numbers, name=name))
                graph.register_initializer(cast)
            else:
                node = ir.node("Cast", [value], {"to": int(dtype)}, name=f"to_{name}")
                graph.insert_before(reader, node)
                cast = node.outputs[0]
            cast.name, cast.dtype, cast.shape = name, dtype, value.shape
            casts[value, dtype] = cast
        return casts[value, dtype]

    for node in list(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        is_exact = any(scope in heads for scope in scopes) or (bool(scopes) and scopes[-1] in samplers)
        starts = node.op_type in _PRODUCTS and (bool(scopes) or node.op_type == "Conv")
        continues = node.op_type in _BETWEEN and bool(scopes) and not rounded.isdisjoint(node.inputs)
        is_half = (starts or continues) and not is_exact and set(graph.outputs).isdisjoint(node.outputs)
        for place, value in enumerate(node.inputs):
            is_data = value is not None and not (node.op_type == "Resize" and place)  # its scales must be fp32
            if is_data and is_half and value.dtype == _FLOAT:
                node.replace_input_with(place, as_type(value, _HALF, node))
            elif value in rounded and not is_half and node.op_type != "Shape":
                node.replace_input_with(place, as_type(value, _FLOAT, node))
        if not is_half:
            continue
        outputs = node.outputs if node.op_type == "Split" else node.outputs[:1]
        for value in outputs:
            value.dtype = _HALF
            rounded.add(value)
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]
