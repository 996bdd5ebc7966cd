"""An XCom backend that keeps values in files and, like many, takes whatever is stored for a reference of its own."""

import json
import os
import uuid
from pathlib import Path

from airflow.sdk.bases.xcom import BaseXCom


def _file(reference):
    return Path(os.environ["AIRFLOW_HOME"], reference.removeprefix("strict://"))


class StrictXCom(BaseXCom):
    @staticmethod
    def serialize_value(value, **_):
        reference = f"strict://xcom-{uuid.uuid4()}"
        _file(reference).write_text(json.dumps(BaseXCom.serialize_value(value)))
        return reference

    @staticmethod
    def deserialize_value(result):
        return json.loads(_file(result.value).read_text())

    @classmethod
    def purge(cls, xcom, *_):
        _file(xcom.value).unlink(missing_ok=True)
