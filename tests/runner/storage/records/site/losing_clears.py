"""A plugin by which Airflow carries out a clear, and then fails to answer. The tab's calls pass no proxy."""

from airflow.plugins_manager import AirflowPlugin


class LoseTheAnswer:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if not scope.get("path", "").endswith("/clearTaskInstances"):
            return await self.app(scope, receive, send)
        request, answer = await receive(), []

        unread = [request]

        async def again():
            return unread.pop() if unread else await receive()

        async def keep(message):
            answer.append(message)

        await self.app(scope, again, keep)
        if b'"dry_run":false' in request["body"].replace(b" ", b""):
            raise ConnectionError("the answer to a clear is lost")
        for message in answer:
            await send(message)


class Losing(AirflowPlugin):
    name = "losing_clears"
    fastapi_root_middlewares = [{"name": "lose", "middleware": LoseTheAnswer}]  # noqa: RUF012
