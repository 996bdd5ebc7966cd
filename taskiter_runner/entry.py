"""The ``airflow.policy`` entry point, which Airflow loads during ``import airflow`` in every process."""

import logging

try:
    from taskiter_runner.patches.install import install

    install()
except Exception:  # Anything raised here would break `import airflow`.
    logging.getLogger("taskiter").warning("airflow-taskiter could not start and stays off", exc_info=True)
