"""Integer versions of a model. Only what is learned is quantized.

The regression around the stages divides by small differences, and the pixels themselves need more
than 8 bits, so those steps stay in float. The converter's own modes cannot be told to leave them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from scipy.cluster.hierarchy import DisjointSet

from keras_mmunfold.export.flatbuffer import Graph, Op
from keras_mmunfold.layers.base import PixelLayer, convolutions, sublayers
from keras_mmunfold.layers.lesita import LeSITA

Batch = Mapping[str, np.ndarray]
_RUNTIME = "2.5.0"  # The release that added the last of these integer operators.
_LARGE = 2**14  # A kernel with this many floats is stored in 16 bits.
_CLIPPED = 0.03  # The percentage of values, at each end, that calibration lets saturate.
_SUM_SCALE_RATIOS = 2**-10, 2**8  # XNNPACK's limits on an input's scale over the output's.
_BOUNDS = (Op.MINIMUM, Op.MAXIMUM)
_COPIES = (Op.CONCATENATION, Op.DEPTH_TO_SPACE)  # Their inputs and output must share a range.
_ELEMENTWISE = (Op.ADD, Op.SUB, Op.MUL, Op.RELU, Op.ABS, *_BOUNDS, *_COPIES)


def _kernels(layers: Iterable[keras.Layer]) -> list[np.ndarray]:
    """The kernels that these layers learned, other than those from and to pixels."""
    kernels = (weight for layer in layers for weight in layer.get_weights() if weight.ndim == 4)
    return [kernel for kernel in kernels if len(kernel) <= 3 or min(kernel.shape[2:]) > 3]


def _directions(atoms: np.ndarray) -> np.ndarray:
    flat = atoms.reshape(len(atoms), -1)
    return flat / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-30)


def _convolving(graph: Graph, kernels: Sequence[np.ndarray]) -> list[Any]:
    """The operators that apply these kernels, which the converter may have scaled or sliced."""
    found = []
    for operator in graph.operators:
        atoms = graph.values(operator.inputs[1]) if graph.kind(operator) == Op.CONV_2D else None
        if atoms is not None and atoms.any():
            alike = [np.moveaxis(k, -1, 0) for k in kernels if k.shape[:3] == atoms.shape[1:]]
            own = _directions(atoms[atoms.any(axis=(1, 2, 3))])
            if any(np.abs(own @ _directions(each).T).max(axis=1).min() > 0.999 for each in alike):
                found.append(operator)
    return found


def _learning(model: keras.Model) -> list[keras.Layer]:
    return [*convolutions(model), *(x for x in sublayers(model) if isinstance(x, LeSITA))]


def _int8_kernel(graph: Graph, index: int) -> int:
    atoms: Any = graph.values(index)
    scales = np.maximum(np.abs(atoms).max(axis=(1, 2, 3), keepdims=True), 1e-6) / 127
    return graph.constant(np.rint(atoms / scales).astype(np.int8), scales.ravel())


def int8_filters(graph: Graph, model: keras.Model) -> None:
    """Store learned filters as int8 with a scale for each atom. LiteRT then convolves in integers.

    Other large filters are stored in 16 bits, and run in float.
    """
    for operator in _convolving(graph, _kernels(_learning(model))):
        source, kernel, bias = operator.inputs
        operator.inputs = [source, _int8_kernel(graph, kernel), bias]
        operator.opcodeIndex = graph.opcode(Op.CONV_2D, 5)
    for operator in [op for op in graph.operators if graph.kind(op) == Op.CONV_2D]:
        source, kernel, bias = operator.inputs
        if (values := graph.values(kernel)) is not None and values.size >= _LARGE:
            half, whole = graph.constant(values.astype(np.float16)), graph.twin(kernel, "float32")
            graph.operators.insert(0, graph.operator(Op.DEQUANTIZE, [half], whole, version=3))
            operator.inputs = [source, whole, bias]
    graph.require_runtime(_RUNTIME)


def _block(graph: Graph, model: keras.Model) -> list[Any]:
    """The stages' convolutions, and the elementwise steps that read only their results."""
    precise = {
        x for layer in sublayers(model) if isinstance(layer, PixelLayer) for x in sublayers(layer)
    }
    seeds = _convolving(graph, _kernels(x for x in _learning(model) if x not in precise))
    block: list[Any] = []
    made: set[int] = set()
    for operator in graph.operators:
        inputs = [index for index in operator.inputs if graph.values(index) is None]
        follows = graph.kind(operator) in _ELEMENTWISE and made.issuperset(inputs)
        if follows or operator in seeds:
            block.append(operator)
            made.update(operator.outputs)
    return block


def _samples(graph: Graph, tensors: Iterable[int], batches: Sequence[Batch]) -> dict[int, Any]:
    """A random share of the values that each tensor holds on these batches."""
    interpreter = Interpreter(
        model_content=graph.packed(),
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    run, rng = interpreter.get_signature_runner(), np.random.default_rng(0)
    seen: dict[int, list[np.ndarray]] = {index: [] for index in tensors}
    for batch in batches:
        run(**batch)
        for index, found in seen.items():
            found.append(rng.choice(interpreter.get_tensor(index).ravel(), 2**16 // len(batches)))
    return {index: np.concatenate(found) for index, found in seen.items()}


def _steps(values: np.ndarray) -> tuple[float, int]:
    """The scale and zero point that cover nearly all of these values."""
    low, high = np.percentile(values, [_CLIPPED, 100 - _CLIPPED])
    low, high = (min(low, 0), max(high, 0)) if low or high else (0, 2.55)  # Zeros suit any scale.
    return (high - low) / 255, round(-128 - 255 * low / (high - low))


def _by_relu(graph: Graph, operator: Any) -> list[Any]:
    """XNNPACK has no integer min, max or abs, but these sums are the same.

    min(a, b) = a - relu(a - b)    max(a, b) = b + relu(a - b)    |a| = relu(a + a) - a
    """
    a, b, (result,) = operator.inputs[0], operator.inputs[-1], operator.outputs
    scale, kind = max(graph.tensors[x].quantization.scale[0] for x in (a, b)), graph.kind(operator)
    part = graph.twin(result, "int8", 2 * scale if kind == Op.ABS else scale, -128)
    steps = {
        Op.MINIMUM: [(Op.SUB, [a, b]), (Op.SUB, [a, part])],
        Op.MAXIMUM: [(Op.SUB, [a, b]), (Op.ADD, [b, part])],
        Op.ABS: [(Op.ADD, [a, a]), (Op.SUB, [part, a])],
    }[kind]
    options = {Op.ADD: schema.AddOptionsT, Op.SUB: schema.SubOptionsT}
    ends = (part, schema.ActivationFunctionType.RELU), (result, schema.ActivationFunctionType.NONE)
    return [
        graph.operator(step, inputs, output, options[step](activation), version=2)
        for (step, inputs), (output, activation) in zip(steps, ends, strict=True)
    ]


def _calibrated(
    graph: Graph, block: list[Any], batches: Sequence[Batch]
) -> dict[int, tuple[float, int]]:
    """The scale and zero point of each tensor that the block reads or writes."""
    # What only bounds another value shares its range, and may saturate: LeSITA's codes plus a huge
    # threshold do no harm.
    read = {index for op in graph.operators if graph.kind(op) not in _BOUNDS for index in op.inputs}
    groups = DisjointSet()
    for operator in block:
        kind, (result,) = graph.kind(operator), operator.outputs
        for index in (result, *operator.inputs[: 1 if kind == Op.CONV_2D else None]):
            groups.add(index)
            if kind in _COPIES or (kind in _BOUNDS and index not in read):
                groups.merge(index, result)
    seen = _samples(graph, groups, batches)
    steps: dict[int, tuple[float, int]] = {}
    for group in groups.subsets():
        values = np.concatenate([seen[index] for index in group & read or group])
        steps |= dict.fromkeys(group, _steps(values))
    return steps


def _has_supported_scales(graph: Graph, operator: Any, steps: Mapping[int, Any]) -> bool:
    """Whether XNNPACK can requantize a sum's inputs. LiteRT's own kernel may abort if it cannot."""
    if graph.kind(operator) not in (Op.ADD, Op.SUB, *_BOUNDS):
        return True
    low, high = _SUM_SCALE_RATIOS
    return all(low <= steps[x][0] / steps[operator.outputs[0]][0] < high for x in operator.inputs)


def integer_stages(graph: Graph, model: keras.Model, calibration: Sequence[Batch]) -> None:
    """Make the stages one block of int8 operators, with calibrated ranges, and `int8_filters`."""
    block = _block(graph, model)
    steps, twins = _calibrated(graph, block, calibration), {}
    block = [operator for operator in block if _has_supported_scales(graph, operator, steps)]
    for index, (scale, zero) in steps.items():
        if (values := graph.values(index)) is None:
            twins[index] = graph.twin(index, "int8", scale, zero)
        else:
            rounded = np.clip(np.rint(values / scale) + zero, -128, 127)
            twins[index] = graph.constant(np.asarray(rounded, np.int8), scale, zero)

    floats = {index for op in graph.operators if op not in block for index in op.inputs}
    made = {index for index in twins if graph.values(index) is not None}
    operators = []
    for operator in graph.operators:
        if operator not in block:
            operators.append(operator)
            continue
        (result,), kind = operator.outputs, graph.kind(operator)
        for index in twins.keys() & set(operator.inputs) - made:
            operators.append(graph.operator(Op.QUANTIZE, [index], twins[index]))
        made |= {result, *operator.inputs}
        inputs = [twins.get(index, index) for index in operator.inputs]
        if kind == Op.CONV_2D:
            inputs[1] = _int8_kernel(graph, inputs[1])
            scales = steps[operator.inputs[0]][0] * graph.tensors[inputs[1]].quantization.scale
            offsets = np.rint(graph.values(inputs[2]) / scales).clip(-(2**30), 2**30)
            inputs[2] = graph.constant(offsets.astype(np.int32), scales)
        operator.inputs, operator.outputs = inputs, [twins[result]]
        operator.opcodeIndex = graph.opcode(kind, 3 if kind == Op.CONV_2D else 2)
        operators += _by_relu(graph, operator) if kind in (*_BOUNDS, Op.ABS) else [operator]
        if result in floats or result in graph.main.outputs:
            operators.append(graph.operator(Op.DEQUANTIZE, [twins[result]], result, version=2))
    graph.operators[:] = operators
    int8_filters(graph, model)


def with_uint8_pixels(graph: Graph, names: Sequence[str]) -> None:
    """Make the inputs and outputs of these names bytes, of which 255 stands for 1."""
    (signature,), main, twins = graph.model.signatureDefs, graph.main, {}
    for end in (*signature.inputs, *signature.outputs):
        if end.name.decode() in names:
            index = end.tensorIndex
            end.tensorIndex = twins[index] = graph.twin(index, "uint8", 1 / 255)
            if end in signature.inputs:
                graph.operators.insert(0, graph.operator(Op.DEQUANTIZE, [twins[index]], index))
            else:
                graph.operators.append(graph.operator(Op.QUANTIZE, [index], twins[index]))
    main.inputs = [twins.get(index, index) for index in main.inputs]
    main.outputs = [twins.get(index, index) for index in main.outputs]
