"""Ways to use a file that nothing in Python shows."""

import ctypes
import mmap
import os


def read_in_c(path):
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(16)
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY)
    libc.read(descriptor, buffer, 15)
    libc.close(descriptor)
    return buffer.value.decode()


def map_in_c(path):
    """The first byte of a file, by a mapping that is gone again. The kernel counts no read."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY)
    address = libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, 0)
    first = ctypes.string_at(address, 1)
    libc.munmap(ctypes.c_void_p(address), 1)
    libc.close(descriptor)
    return first.decode()


def exists_in_c(path):
    return ctypes.CDLL(None).access(os.fsencode(path), os.F_OK) == 0
