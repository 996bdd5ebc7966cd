"""What ``taskiter demo`` puts on a stack: a Dag file, and the HTTP service that its tasks call."""

from pathlib import Path

DAG_FILE = Path(__file__).with_name("customers.py")
SERVICE = Path(__file__).with_name("service.py")
