"""Remote logging to a folder. Like a provider's with ``delete_local_logs``, it removes the worker's own copy."""

import os
import shutil
from pathlib import Path

from airflow.config_templates.airflow_local_settings import DEFAULT_LOGGING_CONFIG as CONFIG  # noqa: F401

HOME = Path(os.environ["AIRFLOW_HOME"])


class Folder:
    processors = ()

    def upload(self, path, ti=None):
        (remote := HOME / "remote-logs" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(HOME / "logs" / path, remote)

    def read(self, relative_path, ti=None):
        remote = HOME / "remote-logs" / relative_path
        return ([str(remote)], [remote.read_text()]) if remote.exists() else ([], None)


REMOTE_TASK_LOG = Folder()
