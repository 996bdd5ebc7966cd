"""
The programs that a stack starts. All but the janitor are Airflow's own commands, with a few observers attached.

Each is run by its path and imports nothing of this distribution, since its Python may not have it installed.
"""
