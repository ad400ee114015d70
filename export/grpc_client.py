"""Restores an image through TF Serving's gRPC API. It needs tensorflow-serving-api.

python export/grpc_client.py band.png photo.png restored.png
"""

import argparse
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

# A large output exceeds gRPC's default message limit of 4 MB.
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", 256 * 2**20)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("target", "guide", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--server", default="localhost:8500")
    parser.add_argument("--model", default="spectral-x4")
    parser.add_argument("--timeout", type=float, default=200, help="in seconds")
    arguments = parser.parse_args()

    request = predict_pb2.PredictRequest()
    request.model_spec.name, request.model_spec.signature_name = arguments.model, "serve_images"
    for name in ("target", "guide"):
        encoded_images = [getattr(arguments, name).read_bytes()]
        request.inputs[f"{name}_bytes"].CopyFrom(tf.make_tensor_proto(encoded_images))
    with grpc.insecure_channel(arguments.server, CHANNEL_OPTIONS) as channel:
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        response = stub.Predict(request, arguments.timeout)
    with arguments.output.open("xb") as file:
        file.write(response.outputs["restored_bytes"].string_val[0])


if __name__ == "__main__":
    main()
