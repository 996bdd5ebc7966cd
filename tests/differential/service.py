"""The HTTP service that the Dags call. Its standard input is the listening socket."""

import socket

from aiohttp import web


async def user(request):
    if (user_id := int(request.match_info["id"])) < 0:
        raise web.HTTPNotFound
    return web.json_response({"id": user_id, "name": f"user {user_id}", **request.query})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_get("/users/{id}", user)
    web.run_app(app, sock=socket.socket(fileno=0), access_log=None)
