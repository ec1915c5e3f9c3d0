# Many transfers between two regions, described by arrays instead of a pair of slices each.

cdef object checked_offsets(values, uint64_t nbytes, uint64_t length, str name):
    cdef const uint64_t[::1] offsets
    try:
        view = memoryview(values)
    except TypeError:
        view = None
    try:
        if view is not None and view.ndim == 1 and view.itemsize == 8 and view.format in "lLqQ":
            values = view.tobytes()  # a negative offset becomes a huge one, and is refused below
        else:
            values = list(values)
        result = array.array("Q", values)
    except OverflowError:
        raise ValueError(f"{name} must not be negative") from None
    offsets = result
    for i in range(offsets.shape[0]):
        if nbytes > length or offsets[i] > length - nbytes:
            raise ValueError(
                f"{name}[{i}] is {<int64_t>offsets[i]}: {nbytes} bytes from there are out of range "
                f"for a region of {length} bytes"
            )
    return result


@cython.final
cdef class Pages:
    """Equal-sized transfers for `write_many` and `read_many`, without an object for each.

    Transfer `i` moves `nbytes` between `local[local_offsets[i]:]` and
    `remote[remote_offsets[i]:]`. The offsets count bytes, and are any sequence or array of
    integers. They are checked and copied here, so one `Pages` can be used again and again.
    """

    cdef RegionSlice local
    cdef RemoteRegion remote
    cdef const uint64_t[::1] local_offsets
    cdef const uint64_t[::1] remote_offsets
    cdef uint64_t nbytes
    cdef Py_ssize_t count

    def __init__(
        self, RegionSlice local not None, RemoteRegion remote not None, *, local_offsets,
        remote_offsets, nbytes,
    ):
        self.count = 0
        self.local, self.remote = local, remote
        self.nbytes = in_range(nbytes, LARGEST_64, "nbytes")
        here = checked_offsets(local_offsets, self.nbytes, local.length, "local_offsets")
        there = checked_offsets(remote_offsets, self.nbytes, remote.length, "remote_offsets")
        if len(here) != len(there):
            raise ValueError(f"{len(here)} local offsets do not match {len(there)} remote ones")
        self.local_offsets, self.remote_offsets, self.count = here, there, len(here)

    def __len__(self):
        return self.count
