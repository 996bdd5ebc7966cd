"""Makes the FAB auth manager's tables, and the users of test_deployment.py. The argument is their password."""

import sys

from airflow import settings
from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder
from airflow.providers.fab.auth_manager.models.db import FABDBManager

SEES_ONE_DAG = ["Website", "Plugins", "DAG:finished", "DAG Runs", "Task Instances"]
READS = {"one_dag": [*SEES_ONE_DAG, "XComs"], "no_xcoms": [*SEES_ONE_DAG, "Task Logs"]}

FABDBManager(settings.Session()).initdb()
with get_application_builder() as builder:
    security = builder.sm
    security.sync_roles()
    for name, resources in READS.items():
        role = security.add_role(name)
        for resource in resources:
            security.add_permission_to_role(role, security.create_permission("can_read", resource))
    for name in ("Viewer", "User"):  # Without this, Airflow's page shows no plugin's tab.
        security.add_permission_to_role(security.find_role(name), security.create_permission("can_read", "Plugins"))
    for name in (*READS, "Viewer", "User"):
        assert security.add_user(name, name, name, f"{name}@example.com", security.find_role(name), sys.argv[1])
