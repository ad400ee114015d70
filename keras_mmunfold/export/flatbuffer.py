"""Editing the operator graph of a `.tflite` file, including the rewrites for GPU delegates."""

import copy
from typing import Any, override

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

Op, Type = schema.BuiltinOperator, schema.TensorType

_TENSOR_TYPES = {name.lower(): code for name, code in vars(Type).items() if name.isupper()}
_OPERATOR_NAMES = {code: name for name, code in vars(Op).items() if name.isupper()}
_GPU_VECTOR_WIDTH = 4  # A GPU delegate packs channels into vectors of this length.
# The operators that the networks use, keyed by the highest version that the GPU delegate supports,
# from LiteRT's delegates/gpu/common/model_builder.cc. The key is 1 if no later version is needed.
_GPU_OPERATORS_BY_VERSION = {
    1: "AVERAGE_POOL_2D MAX_POOL_2D MEAN PAD PADV2 QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 "
    "RELU_0_TO_1 RELU_N1_TO_1 RESHAPE SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V STRIDED_SLICE SUM "
    "TILE TRANSPOSE",
    2: "ABS ADD CONCATENATION DEPTH_TO_SPACE DIV EXP LOG LOGISTIC MAXIMUM MINIMUM NEG POW RSQRT "
    "SQRT SQUARE SQUARED_DIFFERENCE SUB TANH",
    3: "DEQUANTIZE MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    6: "CONV_2D DEPTHWISE_CONV_2D",
}
_MAX_GPU_VERSIONS = {
    name: version for version, names in _GPU_OPERATORS_BY_VERSION.items() for name in names.split()
}
_CPU_ONLY_SLICE_MASKS = ("ellipsisMask", "newAxisMask", "shrinkAxisMask")


class _DeduplicatingBuilder(flatbuffers.Builder):
    """Serializes equal arrays once, which matters because many tensors have the same shape."""

    def __init__(self) -> None:
        super().__init__()
        self._vector_offsets: dict[tuple[str, bytes], int] = {}

    @override
    def CreateNumpyVector(self, values: np.ndarray) -> int:
        if (key := (values.dtype.str, values.tobytes())) not in self._vector_offsets:
            self._vector_offsets[key] = super().CreateNumpyVector(values)
        return self._vector_offsets[key]


class Graph:
    """A mutable `.tflite` model. Tensors are identified by their index in the first subgraph.

    Args:
        content: The serialized model.

    Attributes:
        model: The unpacked `schema.ModelT`.
        subgraph: Its first subgraph.
        tensors: The subgraph's list of `schema.TensorT`.
        operators: The subgraph's list of `schema.OperatorT`, in execution order. Edit it in place.
    """

    def __init__(self, content: bytes) -> None:
        self.model = schema.ModelT.InitFromPackedBuf(bytearray(content))
        self.subgraph = self.model.subgraphs[0]
        self.tensors, self.operators = self.subgraph.tensors, self.subgraph.operators

    def get_builtin_code(self, operator: Any) -> int:
        """Look up the type of an operator.

        Args:
            operator: An element of `operators`.

        Returns:
            Its builtin code, such as `Op.CONV_2D`.
        """
        return int(self.model.operatorCodes[operator.opcodeIndex].builtinCode)

    def get_shape(self, index: int) -> tuple[int, ...]:
        """Look up the shape of a tensor.

        Args:
            index: The tensor index.

        Returns:
            The shape, which is empty for a scalar.
        """
        shape = self.tensors[index].shape
        return () if shape is None else tuple(shape)

    def get_constant(self, index: int, dtype: str = "float32") -> np.ndarray | None:
        """Read the values of a constant tensor.

        Args:
            index: The tensor index.
            dtype: The expected dtype.

        Returns:
            The values, or None if the tensor is not a constant of that dtype.
        """
        data = self.model.buffers[self.tensors[index].buffer].data
        if data is None or self.tensors[index].type != _TENSOR_TYPES[dtype]:
            return None
        return np.frombuffer(data, dtype).reshape(self.get_shape(index))

    def clone_tensor(self, index: int, dtype: str, scale: Any = None, zero_point: int = 0) -> int:
        """Add a tensor that has the shape of another, and no data.

        Args:
            index: The tensor whose shape is copied.
            dtype: The dtype of the new tensor.
            scale: The quantization scale, a scalar or one per output channel, or None.
            zero_point: The quantized value that represents 0.

        Returns:
            The index of the new tensor.
        """
        self.tensors.append(tensor := copy.copy(self.tensors[index]))
        tensor.type, tensor.quantization, tensor.buffer = _TENSOR_TYPES[dtype], None, 0
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(scale).astype(np.float32)
            tensor.quantization.zeroPoint = np.full(np.size(scale), zero_point, np.int64)
        return len(self.tensors) - 1

    def add_constant(self, values: np.ndarray, scale: Any = None, zero_point: int = 0) -> int:
        """Add a constant tensor.

        Args:
            values: Its values, which also set its shape and dtype.
            scale: The quantization scale, a scalar or one per output channel, or None.
            zero_point: The quantized value that represents 0.

        Returns:
            The index of the new tensor.
        """
        tensor = self.tensors[index := self.clone_tensor(0, values.dtype.name, scale, zero_point)]
        tensor.shape, tensor.shapeSignature = np.array(values.shape, np.int32), None
        tensor.buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        return index

    def register_opcode(self, builtin_code: int, version: int) -> int:
        """Find an entry of the model's opcode table, and append it if it is missing.

        Args:
            builtin_code: The operator type, such as `Op.CONV_2D`.
            version: The operator version.

        Returns:
            The entry's index, for an operator's `opcodeIndex`.
        """
        entries = [(opcode.builtinCode, opcode.version) for opcode in self.model.operatorCodes]
        if (builtin_code, version) in entries:
            return entries.index((builtin_code, version))
        opcode = schema.OperatorCodeT(builtin_code, None, version, builtin_code)
        self.model.operatorCodes.append(opcode)
        return len(entries)

    def create_operator(
        self,
        builtin_code: int,
        inputs: list[int],
        output: int,
        options: Any = None,
        version: int = 1,
    ) -> Any:
        """Create an operator.

        Args:
            builtin_code: The operator type, such as `Op.CONV_2D`.
            inputs: The indices of its input tensors.
            output: The index of its output tensor.
            options: Its builtin options, such as a `schema.Conv2DOptionsT`, or None.
            version: The operator version.

        Returns:
            A `schema.OperatorT`, which the caller must insert into `operators`.
        """
        options_name = type(options).__name__.removesuffix("T")
        options_type = getattr(schema.BuiltinOptions, options_name) if options else 0
        opcode_index = self.register_opcode(builtin_code, version)
        return schema.OperatorT(opcode_index, inputs, [output], options_type, options)

    def require_runtime(self, version: str) -> None:
        """Increase the model's `min_runtime_version` metadata to at least `version`.

        Args:
            version: A LiteRT version, such as "2.5.0".
        """
        (entry,) = (entry for entry in self.model.metadata if entry.name == b"min_runtime_version")
        buffer = self.model.buffers[entry.buffer]
        versions = version, bytes(buffer.data).decode().rstrip("\0")
        newest = max(versions, key=lambda text: [int(part) for part in text.split(".") if part])
        buffer.data = np.frombuffer(newest.encode().ljust(16, b"\0"), np.uint8)

    def serialize(self) -> bytes:
        """Serialize the model.

        Returns:
            The content of a `.tflite` file.
        """
        builder = _DeduplicatingBuilder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def serialize_stripped(self) -> bytes:
        """Remove internal tensor names and unused or duplicate buffers, and serialize the model.

        Returns:
            The content of a `.tflite` file, much smaller than that of `serialize`.
        """
        model, buffers, buffer_indices = self.model, [schema.BufferT()], {b"": 0}

        def retain_buffer(old_index: int) -> int:
            data = model.buffers[old_index].data
            if (key := b"" if data is None else bytes(data)) not in buffer_indices:
                buffer_indices[key] = len(buffers)
                buffers.append(model.buffers[old_index])
            return buffer_indices[key]

        for subgraph in model.subgraphs:
            io_indices = {*subgraph.inputs, *subgraph.outputs}
            used_indices = io_indices.union(*(operator.inputs for operator in subgraph.operators))
            for index, tensor in enumerate(subgraph.tensors):
                if index not in io_indices:
                    tensor.name = None
                if tensor.type == Type.FLOAT32:
                    tensor.quantization = None
                tensor.buffer = retain_buffer(tensor.buffer) if index in used_indices else 0
        for entry in model.metadata:
            entry.buffer = retain_buffer(entry.buffer)
        model.buffers = buffers
        return self.serialize()


def list_cpu_only_operators(graph: Graph) -> list[str]:
    """List the operators that LiteRT's GPU delegate does not support.

    Args:
        graph: The model to check.

    Returns:
        The sorted, unique operator names, such as "SHAPE".
    """
    unsupported_names = set()
    for operator in graph.operators:
        name = _OPERATOR_NAMES[graph.get_builtin_code(operator)]
        version = graph.model.operatorCodes[operator.opcodeIndex].version
        masks = (getattr(operator.builtinOptions, mask, 0) for mask in _CPU_ONLY_SLICE_MASKS)
        ranks = (len(graph.get_shape(index)) for index in (*operator.inputs, *operator.outputs))
        if version > _MAX_GPU_VERSIONS.get(name, 0) or any(masks) or max(ranks) > 4:
            unsupported_names.add(name)
    return sorted(unsupported_names)


def _clone_with_length(graph: Graph, index: int, axis: int, length: int) -> int:
    """Add a float32 tensor with the shape of tensor `index`, except for `length` along `axis`."""
    tensor = graph.tensors[clone_index := graph.clone_tensor(index, "float32")]
    tensor.shape = np.array(graph.get_shape(index), np.int32)
    tensor.shape[axis] = length
    return clone_index


def _create_slice(graph: Graph, source: int, output: int, begin: Any = (0, 0, 0, 0)) -> Any:
    bounds = [graph.add_constant(np.array(x, np.int32)) for x in (begin, graph.get_shape(output))]
    return graph.create_operator(Op.SLICE, [source, *bounds], output)


def _rewrite_gather(graph: Graph, operator: Any, indices: np.ndarray) -> list[Any]:
    """Replace a GATHER of constant indices, which WebGPU cannot compile, by concatenated slices."""
    source, (output,), axis = operator.inputs[0], operator.outputs, operator.builtinOptions.axis
    contiguous_runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    segments, slices = [], []
    for run in contiguous_runs:
        if len(run) == graph.get_shape(source)[axis]:  # WebGPU also fails on a full-size slice.
            segments.append(source)
        else:
            is_only_run = len(contiguous_runs) == 1
            segment = output if is_only_run else _clone_with_length(graph, output, axis, len(run))
            segments.append(segment)
            slices.append(_create_slice(graph, source, segment, run[0] * np.eye(4)[axis]))
    options = schema.ConcatenationOptionsT(axis)
    concatenation = graph.create_operator(Op.CONCATENATION, segments, output, options)
    return slices if segments == [output] else [*slices, concatenation]


def _rewrite_split(graph: Graph, operator: Any) -> list[Any]:
    """Replace a SPLIT by slices.

    WebGPU fuses a sum of the outputs into the SPLIT, which then reads the tensors that it writes.
    """
    source, outputs = operator.inputs[-1], operator.outputs
    output_shape = graph.get_shape(outputs[0])
    stride = np.not_equal(graph.get_shape(source), output_shape) * output_shape
    return [
        _create_slice(graph, source, output, index * stride) for index, output in enumerate(outputs)
    ]


def _pad_channels_with_ones(graph: Graph, operator: Any) -> list[Any]:
    """Pad the operator's inputs with ones to a multiple of 4 channels, and slice its output.

    A GPU also applies a division to the zeros that pad a 4-channel vector. The next convolution
    multiplies the resulting NaN by a weight of zero, which propagates it to every output.
    """
    (output,), padding_operators = operator.outputs, []
    channel_count = graph.get_shape(output)[-1]
    padded_count = -(-channel_count // _GPU_VECTOR_WIDTH) * _GPU_VECTOR_WIDTH
    identity = np.eye(padded_count, channel_count, dtype=np.float32)
    kernel = graph.add_constant(identity[:, None, None])
    bias = graph.add_constant((np.arange(padded_count) >= channel_count).astype(np.float32))
    inputs = list(operator.inputs)
    for position, index in enumerate(inputs):
        if graph.get_shape(index)[3:] == (channel_count,):
            inputs[position] = padded = _clone_with_length(graph, index, -1, padded_count)
            options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1)
            padding_operators.append(
                graph.create_operator(Op.CONV_2D, [index, kernel, bias], padded, options)
            )
    padded_output = _clone_with_length(graph, output, -1, padded_count)
    operator.inputs, operator.outputs = inputs, [padded_output]
    return [*padding_operators, operator, _create_slice(graph, padded_output, output)]


def adapt_for_gpu(graph: Graph) -> None:
    """Rewrite the operators that LiteRT's GPU kernels compute incorrectly or cannot compile.

    Args:
        graph: A model with static shapes. It is modified in place.
    """
    operators = []
    for operator in graph.operators:
        builtin_code, operand = graph.get_builtin_code(operator), operator.inputs[-1]
        output_shape, operand_shape = graph.get_shape(operator.outputs[0]), graph.get_shape(operand)
        indices = graph.get_constant(operand, "int32") if builtin_code == Op.GATHER else None
        if (
            builtin_code in (Op.DIV, Op.RSQRT, Op.LOG)  # These are singular at zero.
            and len(operand_shape) == 4
            and output_shape[-1] == operand_shape[-1]
            and operand_shape[-1] % _GPU_VECTOR_WIDTH
        ):
            operators += _pad_channels_with_ones(graph, operator)
        elif builtin_code == Op.SPLIT and len(output_shape) == 4:
            operators += _rewrite_split(graph, operator)
        elif indices is not None and indices.ndim == 1 and len(output_shape) == 4:
            operators += _rewrite_gather(graph, operator, indices)
        else:
            operators.append(operator)
    graph.operators[:] = operators


def simulate_half_precision(content: bytes) -> bytes:
    """Round every operator's float inputs to float16, as a mobile GPU does.

    Args:
        content: A serialized `.tflite` model.

    Returns:
        The modified model. Convolutions still accumulate in float32.
    """
    graph = Graph(content)
    rounded_indices: dict[int, int] = {}
    operators = []
    for operator in list(graph.operators):
        for index in set(operator.inputs) - rounded_indices.keys() - {-1}:  # -1 is an absent input.
            if (values := graph.get_constant(index)) is not None:
                rounded_values = values.astype(np.float16).astype(np.float32)
                rounded_indices[index] = graph.add_constant(rounded_values)
            elif graph.tensors[index].type == Type.FLOAT32:
                half_index = graph.clone_tensor(index, "float16")
                rounded_indices[index] = rounded_index = graph.clone_tensor(index, "float32")
                operators.append(graph.create_operator(Op.CAST, [index], half_index))
                operators.append(graph.create_operator(Op.CAST, [half_index], rounded_index))
        operator.inputs = [rounded_indices.get(index, index) for index in operator.inputs]
        operators.append(operator)
    graph.operators[:] = operators
    return graph.serialize()
