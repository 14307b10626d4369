"""The baseline: aiohttp on uvloop, which forwards a body and streams the reply, without error handling."""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web


async def main(port, upstream):
    session = aiohttp.ClientSession(upstream, connector=aiohttp.TCPConnector(limit=0))

    async def relay_request(request):
        headers = {name: value for name, value in request.headers.items() if name not in ("Host", "Content-Length")}
        async with session.post(request.path_qs, data=await request.content.read(), headers=headers) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        return response

    await asyncio.get_running_loop().create_server(
        web.Server(relay_request, access_log=None), "127.0.0.1", port, backlog=2048
    )
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), sys.argv[2]))
