"""Copies of a large array or DataFrame that take memory only where they are written to."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

MOST_BYTES_COPIED = 64 * 1024
"""Copying this much takes about as long as mapping it."""


def array_copier(array: Any) -> Callable[[], Any]:
    """Return a function that any thread may call. The array's own cells must need no copying."""
    is_plain = type(array) is sys.modules["numpy"].ndarray and not array.dtype.hasobject
    if is_plain and not array.flags.writeable:
        return array.view  # type: ignore[no-any-return]
    if is_plain and array.nbytes > MOST_BYTES_COPIED:
        with suppress(OSError):
            return _MappedArray(array).copy
    return functools.partial(array.copy, order="K")


def frame_copier(frame: Any) -> Callable[[], Any]:
    """Likewise. pandas copies on write from version 3, and before that if it is told to."""
    pandas = sys.modules["pandas"]
    is_lazy = int(pandas.__version__.split(".")[0]) >= 3 or getattr(pandas.options.mode, "copy_on_write", 0) is True
    return functools.partial(frame.copy, deep=not is_lazy)


class _MappedArray:
    """Each copy is a private mapping of one file. The ``mmap`` module would keep a descriptor open for each."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        self._bytes = ctypes.c_char * array.nbytes
        self._file = file = _file_in_memory()
        weakref.finalize(self, file.close)
        file.write(array.ravel(self._order).view("u1"))
        file.flush()

    def copy(self) -> Any:
        array, library = self._array, _c_library()
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = library.mmap(None, array.nbytes, access, mmap.MAP_PRIVATE, self._file.fileno(), 0)
        if address == -1:
            return array.copy(order="K")
        memory = self._bytes.from_address(address)
        weakref.finalize(memory, library.munmap, address, array.nbytes).atexit = False
        return type(array)(array.shape, array.dtype, memory, order=self._order)


def _file_in_memory() -> Any:
    return os.fdopen(os.memfd_create("taskiter"), "wb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


@functools.cache
def _c_library() -> Any:
    library, address, size, number = ctypes.PyDLL(None), ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = address
    library.mmap.argtypes = ctypes.c_void_p, size, number, number, number, ctypes.c_long
    library.munmap.argtypes = address, size
    return library
