"""libibverbs and librdmacm, as the objects of `interface.py`."""

from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport EAGAIN, EBADF, ENODEV, errno
from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen

from .. cimport abi
from ..ports cimport CqPort, QpPort

import os
import resource
from contextlib import ExitStack

from ..._errors import RdmaError
from ..forks import close_in_children, forget
from ..interface import Capacity, CmEvent, Endpoint, Gid, GidType, Limits, PortInfo
from .removal import nic_of_node, note_librdmacms_context, release_librdmacms_context
from .sockaddr import pack_sockaddr, unpack_sockaddr

include "libraries.pxi"
include "context.pxi"
include "queues.pxi"
include "cm.pxi"
include "borrowed.pxi"
