"""Adapters: the only modules, with the patches, that use private names of the Task SDK."""
