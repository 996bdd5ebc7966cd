"""The Dag file that ``taskiter demo`` puts on a stack."""

from pathlib import Path

DAG_FILE = Path(__file__).with_name("documents.py")
