"""Runs a SavedModel through TensorFlow's C API, with the loader that TF Serving uses.

python c_api_loader.py MODEL_DIRECTORY REQUEST.npz OUTPUT_TENSOR RESULT.npy

REQUEST.npz maps each input tensor's name to its value: float32 arrays, or a file's bytes as uint8.
"""

import ctypes
import importlib.util
import sys
from pathlib import Path

import numpy as np

FLOAT, STRING = 1, 7  # Values of the TF_DataType enum.
TSTRING_SIZE = 24  # sizeof(TF_TString), in bytes.
POINTER = ctypes.c_void_p
tensorflow_directory = Path(importlib.util.find_spec("tensorflow").origin).parent
library = ctypes.CDLL(str(tensorflow_directory / "libtensorflow_cc.so.2"), ctypes.RTLD_GLOBAL)


class TensorEndpoint(ctypes.Structure):
    _fields_ = (("operation", POINTER), ("index", ctypes.c_int))


def call_tf(name, *arguments, return_type=POINTER):
    function = getattr(library, f"TF_{name}")
    function.restype = return_type
    result = function(*arguments)
    return POINTER(result) if return_type is POINTER else result


def check_status(status):
    if call_tf("GetCode", status, return_type=ctypes.c_int):
        sys.exit(call_tf("Message", status, return_type=ctypes.c_char_p).decode())


def create_tensor(array):
    is_encoded_file = array.dtype == np.uint8
    dtype, shape, byte_count = (
        (STRING, (1,), TSTRING_SIZE) if is_encoded_file else (FLOAT, array.shape, array.nbytes)
    )
    tensor = call_tf(
        "AllocateTensor",
        dtype,
        (ctypes.c_int64 * len(shape))(*shape),
        len(shape),
        ctypes.c_size_t(byte_count),
    )
    data = call_tf("TensorData", tensor)
    if is_encoded_file:
        call_tf("StringInit", data)
        call_tf("StringCopy", data, array.tobytes(), ctypes.c_size_t(array.size))
    else:
        ctypes.memmove(data, array.tobytes(), byte_count)
    return tensor


def read_tensor(tensor):
    data = call_tf("TensorData", tensor)
    if call_tf("TensorType", tensor, return_type=ctypes.c_int) == STRING:
        byte_count = call_tf("StringGetSize", data, return_type=ctypes.c_size_t)
        return np.frombuffer(
            ctypes.string_at(call_tf("StringGetDataPointer", data), byte_count), np.uint8
        )
    shape = [call_tf("Dim", tensor, axis, return_type=ctypes.c_int64) for axis in range(4)]
    return np.frombuffer(ctypes.string_at(data, 4 * int(np.prod(shape))), np.float32).reshape(shape)


def main(model_directory, request_path, output_name, result_path):
    status, graph, tags = call_tf("NewStatus"), call_tf("NewGraph"), (ctypes.c_char_p * 1)(b"serve")
    options = call_tf("NewSessionOptions")
    session = call_tf(
        "LoadSessionFromSavedModel",
        options,
        None,
        model_directory.encode(),
        tags,
        1,
        graph,
        None,
        status,
    )
    check_status(status)

    def find_tensor(name):
        operation, index = name.split(":")
        return TensorEndpoint(
            call_tf("GraphOperationByName", graph, operation.encode()), int(index)
        )

    feeds = np.load(request_path)
    inputs = (TensorEndpoint * len(feeds))(*map(find_tensor, feeds))
    input_tensors, output_tensors = (
        (POINTER * len(feeds))(*map(create_tensor, feeds.values())),
        (POINTER * 1)(),
    )
    outputs = (TensorEndpoint * 1)(find_tensor(output_name))
    call_tf(
        "SessionRun",
        session,
        None,
        inputs,
        input_tensors,
        len(feeds),
        outputs,
        output_tensors,
        1,
        None,
        0,
        None,
        status,
    )
    check_status(status)
    assert not {"tensorflow", "keras", "keras_mmunfold"} & set(sys.modules)
    np.save(result_path, read_tensor(POINTER(output_tensors[0])))


if __name__ == "__main__":
    main(*sys.argv[1:])
