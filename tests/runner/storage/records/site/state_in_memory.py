"""A ``[state_store] backend`` that keeps nothing in Airflow's database."""

from airflow.state.metastore import MetastoreBackend

VALUES = {}


class InMemory(MetastoreBackend):
    def get(self, scope, key, **_):
        return VALUES.get((scope, key))

    def set(self, scope, key, value, **_):
        VALUES[scope, key] = value

    def delete(self, scope, key, **_):
        VALUES.pop((scope, key), None)
