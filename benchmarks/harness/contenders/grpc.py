"""grpc.aio: unary calls of raw bytes, so that it pays nothing for protobuf."""

import grpc

from . import SMALL, Run, Setup, check, in_flight


async def _echo(request: bytes, context: object) -> bytes:
    return request


async def server(setup: Setup) -> None:
    service = grpc.aio.server()
    handlers = {"echo": grpc.unary_unary_rpc_method_handler(_echo)}
    service.add_registered_method_handlers("bench", handlers)
    service.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", handlers)])
    port = service.add_insecure_port(f"{setup.host}:0")
    await service.start()
    setup.swap(port)
    await service.wait_for_termination()


async def client(setup: Setup) -> dict[str, Run]:
    options = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
    channel = grpc.aio.insecure_channel(f"ipv4:{setup.host}:{setup.swap()}", options)
    await channel.channel_ready()
    call = channel.unary_unary("/bench/echo", _registered_method=True)

    async def calls(count: int) -> None:
        for _ in range(count):
            echo = await call(SMALL)
        check(echo)

    return {"round-trip": calls, "calls": in_flight(calls)}
