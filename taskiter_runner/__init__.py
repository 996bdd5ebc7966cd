"""Run any Airflow operator over many items inside one task instance."""
