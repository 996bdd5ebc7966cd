"""
The model test: generated Dags and histories, run in memory and compared with a plain reference.

It meets the product only at the Task SDK's messages and the REST API, and knows none of its keys or formats.

- `histories` says what can happen, and generates it.
- `server` and `rest` stand in for Airflow, and `worker` runs one try against them, with its faults.
- `world` is the user's side: the Dag file, and the systems that its items work on.
- `reference` says what may come of it, and `play` connects them all.
"""
