"""Adapters to Airflow. With the patches, they are the only modules that use its private names."""
