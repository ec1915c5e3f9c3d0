"""libibverbs and librdmacm, as the objects of `interface.py`.

Each verb that creates, changes or destroys something runs without the GIL.
"""

from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport EAGAIN, EBADF, EBUSY, EINTR, ENODEV, errno
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, getenv
from libc.string cimport memcpy, memset, strcmp
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen
from posix.stdlib cimport putenv

from .. cimport abi
from ..hot_path cimport DriverCq, DriverQp, DriverSrq

import os
import threading
from contextlib import ExitStack
from ipaddress import ip_address

from ..._errors import RdmaError
from ..forks import close_in_children, forget
from ..interface import Capabilities, Capacity, CmEvent, Endpoint, Gid, GidType, PortInfo, SrqTraits
from .host import Interface, addresses_of, locked_memory_limit, without_neighbours
from .removal import nic_of_node, note_librdmacms_context, release_librdmacms_context
from .sockaddr import pack_sockaddr, unpack_sockaddr

include "libraries.pxi"
include "interfaces.pxi"
include "context.pxi"
include "pd.pxi"
include "queues.pxi"
include "cm.pxi"
include "datagrams.pxi"
include "borrowed.pxi"
