"""An ordinary aiohttp application, served and called over RDMA."""

import asyncio

import aiohttp
from aiohttp import web

import aiordma


class RdmaSite(web.BaseSite):
    """In place of `web.TCPSite`."""

    def __init__(self, runner, host, port):
        super().__init__(runner)
        self.host, self.port = host, port

    @property
    def name(self):
        return f"http://{self.host}:{self.port}"

    async def start(self):
        await super().start()
        self._server = await aiordma.streams.create_server(
            self._runner.server, self.host, self.port
        )
        self.port = self._server.port


class RdmaConnector(aiohttp.BaseConnector):
    """In place of `aiohttp.TCPConnector`, for http:// and ws:// URLs."""

    async def _create_connection(self, request, traces, timeout):
        if request.is_ssl():
            raise ValueError("this connector does no TLS")
        _, protocol = await aiordma.streams.create_connection(
            self._factory, request.url.host, request.url.port
        )
        return protocol


async def greet(request):
    return web.json_response({"hello": request.match_info["name"]})


async def main():
    app = web.Application()
    app.router.add_get("/greet/{name}", greet)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        site = RdmaSite(runner, "localhost", 0)
        await site.start()
        async with (
            aiohttp.ClientSession(site.name, connector=RdmaConnector()) as session,
            session.get("/greet/rdma") as response,
        ):
            print(response.status, await response.json())
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
