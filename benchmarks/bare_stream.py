"""A gRPC server that streams as many bytes as it is asked for, and does nothing else."""

import asyncio

import grpc

from tilewire.serving.heap import keep_freed_memory


async def serve() -> None:
    keep_freed_memory()  # as an encoder does
    messages: dict[int, bytes] = {}

    async def send(request: bytes, context: grpc.aio.ServicerContext) -> None:
        count, size = map(int, request.split())
        if size not in messages:
            messages[size] = b"x" * size
        for _ in range(count):
            await context.write(messages[size])

    methods = {"Send": grpc.unary_stream_rpc_method_handler(send)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve())
