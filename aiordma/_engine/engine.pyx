"""One module, so that the C compiler sees the whole hot path; one file for each of its jobs."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo, PyBuffer_IsContiguous
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from cpython.memoryview cimport PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cpython.pythread cimport PyThread_get_thread_ident
from libc.errno cimport ENOTCONN
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from .._drivers cimport abi
from .._drivers.hot_path cimport DriverCq, DriverQp, DriverSrq, htonl, ntohl

import array
import asyncio
import bisect
import collections
import copy
import functools
import ipaddress
import itertools
import logging
import operator
import os
import re
import struct
import sys

from .._drivers import MULTICAST_QKEY
from .._errors import (
    ClosedError, ConnectionLostError, LeaseEndedError, QueueFullError, RdmaError, UnsupportedError,
    completion_error,
)

logger = logging.getLogger("aiordma")

include "reactor.pxi"
include "spin.pxi"
include "waiters.pxi"
include "dlpack.pxi"
include "memory.pxi"
include "pages.pxi"
include "blocks.pxi"
include "results.pxi"
include "work.pxi"
include "borrowed.pxi"
include "plans.pxi"
include "strided.pxi"
include "slices.pxi"
include "cq.pxi"
include "send_queue.pxi"
include "recv_queue.pxi"
include "srq.pxi"
include "qp.pxi"
include "transfers.pxi"
include "gpu.pxi"
include "link.pxi"
include "datagram_address.pxi"
include "datagrams.pxi"
