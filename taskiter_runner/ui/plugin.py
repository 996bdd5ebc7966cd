"""The ``airflow.plugins`` entry point. Every task loads it, so it imports the web application only when asked."""

from __future__ import annotations

from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin

from taskiter_runner import options


def _icon(colour: str) -> str:
    squares = "".join(f"M{x} {y}h4v4h-4z" for y in (1, 6, 11) for x in (1, 6, 11) if (x, y) != (11, 11))
    svg = f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'><path fill='%23{colour}' d='{squares}'/></svg>"
    return f"data:image/svg+xml,{svg}"


class TaskiterPlugin(AirflowPlugin):
    name = "taskiter"

    @property
    def fastapi_apps(self) -> list[Any]:  # type: ignore[override]
        if not options.enabled():
            return []
        from taskiter_runner.ui.app import app

        return [{"name": "Taskiter", "app": app, "url_prefix": "/taskiter"}]

    @property
    def external_views(self) -> list[Any]:  # type: ignore[override]
        tab = {
            "name": "Items",
            "destination": "task_instance",
            "url_route": "taskiter",
            # Relative, so that it follows the UI's own base path behind a proxy.
            "href": "taskiter/dags/{DAG_ID}/tab.html?run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
            "icon": _icon("52525b"),
            "icon_dark_mode": _icon("a1a1aa"),
        }
        return [tab] if options.enabled() else []
