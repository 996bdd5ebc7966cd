"""An auth manager with permissions by Dag, which the simple one lacks."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class Guarded(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **request):
        if user.username == "viewer" and details and details.id == "private":
            return False
        return super().is_authorized_dag(user=user, details=details, **request)
