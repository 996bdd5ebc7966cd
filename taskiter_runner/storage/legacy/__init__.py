"""
Readers of what releases 0.1.0 and 0.2.0 stored. docs/formats.md describes those formats.

They turn rows into blocks, and manifests into the plain values of today's. Nothing above storage knows of them.
"""
