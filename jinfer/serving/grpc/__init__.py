"""The gRPC server and its client. scripts/make_stubs.py writes the files named inference_pb2."""
