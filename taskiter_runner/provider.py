"""The ``apache_airflow_provider`` entry point, by which Airflow lists the package and its options."""

from __future__ import annotations

from typing import Any

from taskiter_runner import options


def get_provider_info() -> dict[str, Any]:
    config: dict[str, Any] = {}
    for option in options.ALL:
        description = "Options of airflow-taskiter." if option.section == "taskiter" else None
        config.setdefault(option.section, {"description": description, "options": {}})["options"][option.key] = {
            "description": option.description,
            "version_added": "0.1.0",
            "type": _type(option),
            "example": None,
            "default": option.default,
        }
    return {
        "package-name": "airflow-taskiter",
        "name": "Taskiter",
        "description": "Run any Airflow operator over many items inside one task instance.",
        "config": config,
    }


def _type(option: options.Option[object]) -> str:
    if option.default in ("True", "False"):
        return "boolean"
    if option.key.endswith("_seconds"):
        return "float"
    return "integer" if option.default.isdecimal() else "string"
