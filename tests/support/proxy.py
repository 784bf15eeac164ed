"""Stands between a real encoder and its callers, and tampers with chosen images' tiles."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from tilewire.internal.v1 import encoder_pb2_grpc, replica_pb2_grpc


class Proxy(encoder_pb2_grpc.EncoderServiceServicer, replica_pb2_grpc.ReplicaServiceServicer):
    def __init__(self, channel):
        self.address = None
        self.tamper = {}  # image file -> function from the true stream of tiles to another
        self._files = {}
        self._encoder = encoder_pb2_grpc.EncoderServiceStub(channel)
        self._replica = replica_pb2_grpc.ReplicaServiceStub(channel)

    def Describe(self, request, context):
        return self._replica.Describe(request, timeout=context.time_remaining())

    def Stage(self, request, context):
        self._files[request.image_key] = request.data
        return _relay(self._encoder.Stage(request), context)

    def Pull(self, request, context):
        tamper = self.tamper.get(self._files[request.image_key], iter)
        return tamper(_relay(self._encoder.Pull(request), context))


def _relay(call, context):
    context.add_callback(call.cancel)
    try:
        yield from call
    except grpc.RpcError as error:
        context.set_trailing_metadata(error.trailing_metadata())
        context.abort(error.code(), error.details())


@contextmanager
def proxy_to(address, socket=None):
    with grpc.insecure_channel(address) as channel:
        proxy, server = Proxy(channel), grpc.server(ThreadPoolExecutor(64))
        encoder_pb2_grpc.add_EncoderServiceServicer_to_server(proxy, server)
        replica_pb2_grpc.add_ReplicaServiceServicer_to_server(proxy, server)
        port = server.add_insecure_port(socket or "127.0.0.1:0")
        proxy.address = socket or f"127.0.0.1:{port}"
        server.start()
        try:
            yield proxy
        finally:
            server.stop(0)
