# A datagram QP's address, and reading one from the header of a received datagram.

cdef object ADDRESS_LAYOUT = struct.Struct("!BII18s")  # its version, qp_num, qkey and `host`

cdef enum:
    GID_BYTES = 16
    HOST_BYTES = 18
    GRH_BYTES = 40  # a received datagram's data starts here, whether or not a GRH came


@cython.final
@cython.freelist(16)
cdef class DatagramAddress:
    """Where a datagram goes, or came from: `qp_num`, `gid`, `lid` and `qkey`.

    Frozen, hashable and picklable. Make one yourself only to reach another library's QP. `gid` is
    16 bytes, or on RoCE an IP address; on InfiniBand, zeros mean no global route header.
    """

    cdef readonly uint32_t qp_num
    cdef readonly uint32_t qkey
    cdef bytes host  # the GID and the LID: all that an address handle depends on

    NBYTES = 27

    def __init__(self, *, qp_num, gid, lid=0, qkey=MULTICAST_QKEY):
        if self.host is not None:
            raise TypeError("a DatagramAddress is frozen")
        self.qp_num = in_range(qp_num, 0xFF_FFFF, "qp_num")
        self.qkey = in_range(qkey, 0x7FFF_FFFF, "qkey")  # the rest are reserved for the kernel
        self.host = gid_bytes(gid) + int(in_range(lid, 0xFFFF, "lid")).to_bytes(2, "big")

    @property
    def gid(self):
        return self.host[:GID_BYTES]

    @property
    def lid(self):
        return int.from_bytes(self.host[GID_BYTES:], "big")

    def to_bytes(self):
        """`NBYTES` (27), big-endian: version 1 (1), qp_num (4), qkey (4), gid (16), lid (2)."""
        return ADDRESS_LAYOUT.pack(1, self.qp_num, self.qkey, self.host)

    @classmethod
    def from_bytes(cls, data):
        """The reverse of `to_bytes`. Raises `ValueError` for anything else."""
        view = plain_view(data)
        if view.nbytes != cls.NBYTES:
            raise ValueError(f"a DatagramAddress is {cls.NBYTES} bytes, not {view.nbytes}")
        version, qp_num, qkey, host = ADDRESS_LAYOUT.unpack(view.tobytes())
        if version != 1:
            raise ValueError(
                f"a DatagramAddress of version {version} is malformed, or from a newer aiordma"
            )
        lid = int.from_bytes(host[GID_BYTES:], "big")
        return cls(qp_num=qp_num, gid=host[:GID_BYTES], lid=lid, qkey=qkey)

    def __eq__(self, other):
        if type(other) is not DatagramAddress:
            return NotImplemented
        cdef DatagramAddress that = <DatagramAddress>other
        return self.qp_num == that.qp_num and self.qkey == that.qkey and self.host == that.host

    def __hash__(self):
        return hash(self.host) ^ self.qp_num

    def __reduce__(self):
        return _unpickle_datagram_address, (self.to_bytes(),)

    def __repr__(self):
        ip = ipaddress.IPv6Address(self.gid)
        return (
            f"DatagramAddress(qp_num={self.qp_num:#x}, gid='{ip.ipv4_mapped or ip}', "
            f"lid={self.lid}, qkey={self.qkey:#x})"
        )


def _unpickle_datagram_address(data):
    return DatagramAddress.from_bytes(data)


_unpickle_datagram_address.__module__ = "aiordma"  # stored pickles name it, so it must never move


def host_of(DatagramAddress address not None):
    """Addresses for which this is equal share an address handle."""
    return address.host


cdef bytes gid_bytes(gid):
    if isinstance(gid, (str, ipaddress.IPv4Address, ipaddress.IPv6Address)):
        ip = ipaddress.ip_address(gid)
        return ip.packed if ip.version == 6 else bytes(10) + b"\xff\xff" + ip.packed
    view = plain_view(gid)
    if view.nbytes != GID_BYTES:
        raise ValueError(f"gid must be 16 bytes or an IP address, not {view.nbytes} bytes")
    return view.tobytes()


cdef void read_host(
    unsigned char* host, const unsigned char* header, Origin origin, bint is_ethernet
) noexcept:
    """Fill in the sender's GID and LID. On Ethernet a completion's LID means nothing."""
    memset(host, 0, HOST_BYTES)
    if not is_ethernet:
        host[16], host[17] = origin.lid >> 8, origin.lid & 0xFF
    if is_ethernet and is_ipv4_header(header):
        host[10] = host[11] = 0xFF
        memcpy(host + 12, header + 32, 4)
    elif origin.has_grh:
        memcpy(host, header + 8, GID_BYTES)


cdef inline bint is_ipv4_header(const unsigned char* header) noexcept:
    """RoCE v2 puts an IPv4 header in the last 20 bytes, and leaves the first 20 undefined.

    If the start could also be a GRH's or an IPv6 header's, the checksum decides.
    """
    cdef uint32_t total = 0
    cdef int i
    if header[20] != 0x45 or header[0] >> 4 != 6:
        return header[20] == 0x45
    for i in range(20, GRH_BYTES, 2):
        total += header[i] << 8 | header[i + 1]
    return total % 0xFFFF == 0
