"""
The suite behind ``taskiter conformance``: each case under the four pairings of stock and patched sides.

The process that runs the suite never imports Airflow, so modules that it shares with tasks do so only in functions.
"""
