"""The admin port: the panel, the JSON API and the metrics, protected by one token."""

from proxy.admin.app import create_admin_app

__all__ = ["create_admin_app"]
