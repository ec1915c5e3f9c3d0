"""One program for both of anyio's back ends: `python anyio_echo.py [asyncio|trio]`."""

import sys

import anyio

import aiordma


async def echo_once(listener: aiordma.Listener) -> None:
    async with listener.accept() as qp:
        await qp.send(await qp.recv())


async def main() -> None:
    async with aiordma.listen("localhost", 0) as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(echo_once, listener)
        async with aiordma.connect("localhost", listener.port) as qp:
            with anyio.move_on_after(0.01):
                await qp.recv()  # nothing comes yet, and giving up loses nothing
            await qp.send(b"hello")
            print(f"{await qp.recv()!r} came back through {qp.device.name}")


if __name__ == "__main__":
    anyio.run(main, backend=sys.argv[1] if sys.argv[1:] else "asyncio")
