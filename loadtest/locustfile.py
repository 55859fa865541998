"""locust -f loadtest/locustfile.py -H http://localhost:8000"""

from draftgate_load.users import DraftgateUser

__all__ = ["DraftgateUser"]
