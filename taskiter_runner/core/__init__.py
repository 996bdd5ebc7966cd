"""The values and rules that every other layer speaks of. Plain Python: nothing here imports Airflow."""
