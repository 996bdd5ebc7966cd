"""
Readers of what releases 0.1.0 and 0.2.0 stored.

They turn rows into blocks, and manifests into the plain values of today's. Nothing above storage knows of them, and
nothing is rewritten: a handle's old page becomes a link that says in ``legacy`` what its lines are, and a checkpoint's
slots become its first stream, marked ``is_legacy``. Up to version 3, a row was a line of ASCII:

    INDEX FINGERPRINT VALUE[<tab>KEY<tab>VALUE]...[<unit separator>NOTE[<unit separator>INPUT]]

- FINGERPRINT: In hexadecimal, after that of the item's own arguments if the two differ.
- VALUE: JSON, or a mark: ``-`` skipped, ``.`` no stored result, ``!`` failed, ``?`` chosen to run again.
- KEY: A pushed XCom's key as a JSON string, or ``0`` for the item's asset events.
- NOTE: From version 3: ``[try, attempts, microseconds, preview, key, label, fault, secret_in, ran_at]``, less any
  nulls at its end.

What held those:

- Handle: ``parts`` for the values, and ``notes`` and ``inputs`` by state. Without ``notes``, ``failures`` has
  ``[label, error]`` for each tolerated failure. A part has ``task_id``, ``name``, the ``counts`` and ``firsts`` of
  its pages, or one page ``inline``.
- Page: ``version``, ``name``, the ``runs`` of its indexes, and its lines as one string of ``values``. It is packed if
  it is large.
- Share's summary: Had the handle's fields among its own, and ``parts`` by XCom key.
- Checkpoint: The header has a ``generation`` and a number of ``slots``. ``taskiter.checkpoint.N`` has the
  ``generation``, a ``serial``, a ``crc``, the ``stored`` rows, and the references that it ``replaces``. A slot with a
  lower serial than one before it is ignored. The pieces of one write take consecutive slots.
- Earlier try: ``failures`` has a line for each, with its index, a space and its note.
"""
