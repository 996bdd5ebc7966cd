"""The Items tab of a task instance in Airflow's UI."""
