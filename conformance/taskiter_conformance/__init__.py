"""The protocol and chaos suites, run against a real supervisor."""
