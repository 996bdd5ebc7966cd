"""Concurrent serving and kill handling in the supervisor."""
