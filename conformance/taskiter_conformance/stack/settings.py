"""The Airflow options of a stack, and the environment that carries them."""

from __future__ import annotations

import base64
import os
import secrets
from collections.abc import Mapping

ALWAYS = {
    "api.host": "127.0.0.1",
    "core.dags_are_paused_at_creation": False,
    "core.hostname_callable": "socket.gethostname",
    "core.load_examples": False,
    "core.min_serialized_dag_update_interval": 0,
    "core.mp_start_method": "fork",
    "core.simple_auth_manager_users": "admin:admin,viewer:viewer",
    # A file is parsed when publish() asks for it, and at no other time.
    "dag_processor.file_parsing_sort_mode": "alphabetical",
    "dag_processor.min_file_process_interval": 10**8,
    "dag_processor.print_stats_interval": 0,
    "dag_processor.refresh_interval": 10**8,
    "dag_processor.stale_dag_threshold": 0,
    "logging.colored_console_log": False,
}

TUNED = {
    "core.default_task_retry_delay": 0,
    "core.max_active_runs_per_dag": 64,
    "core.parallelism": 8,
    # A task learns that it was cleared or marked failed from its next heartbeat.
    "workers.min_heartbeat_interval": 2,
}


def for_server(port: int) -> dict[str, object]:
    """Return the options that tie one stack's components together."""
    return {
        "api.port": port,
        "api.base_url": f"http://127.0.0.1:{port}",
        "api.secret_key": secrets.token_hex(32),
        "api_auth.jwt_secret": secrets.token_hex(32),
        "core.execution_api_server_url": f"http://127.0.0.1:{port}/execution/",
        "core.fernet_key": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
    }


def as_environment(config: Mapping[str, object]) -> dict[str, str]:
    """Turn options named ``section.key`` into Airflow's environment variables."""
    variables = {}
    for name, value in config.items():
        section, _, key = name.rpartition(".")
        if not section:
            raise ValueError(f"the option {name!r} lacks its section; write it as in 'core.xcom_backend'")
        variables[f"AIRFLOW__{section.replace('.', '_')}__{key}".upper()] = str(value)
    return variables


def inherited_environment() -> dict[str, str]:
    """Return this process's environment without anything that points at another Airflow, or at a proxy for ours."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "_AIRFLOW"))}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every task would compile what it imports.
    direct = ",".join(filter(None, ["127.0.0.1", kept.get("no_proxy") or kept.get("NO_PROXY")]))
    return {**kept, "no_proxy": direct, "NO_PROXY": direct}
