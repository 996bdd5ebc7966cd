"""A customer API that takes 50 ms to answer and has lost a few records. It listens on its standard input."""

import asyncio
import socket

from aiohttp import web


async def customer(request: web.Request) -> web.Response:
    number = int(request.match_info["number"])
    await asyncio.sleep(0.05)
    if number % 2500 == 123:
        raise web.HTTPNotFound
    return web.json_response({"id": number, "name": f"Customer {number}", "orders": number % 7})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_get(r"/customers/{number:\d+}", customer)
    web.run_app(app, sock=socket.socket(fileno=0), access_log=None)
