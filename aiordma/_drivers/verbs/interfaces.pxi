# The network interfaces of this namespace, which the standard library does not list.

cdef extern from "<ifaddrs.h>" nogil:
    struct sockaddr:
        unsigned short sa_family

    struct ifaddrs:
        ifaddrs* ifa_next
        char* ifa_name
        unsigned ifa_flags
        sockaddr* ifa_addr

    int getifaddrs(ifaddrs**)
    void freeifaddrs(ifaddrs*)

cdef extern from "<netpacket/packet.h>":
    struct sockaddr_ll:
        unsigned char sll_halen
        unsigned char sll_addr[8]  # libc makes room for a longer one

cdef extern from "<net/if.h>":
    enum:
        IFF_UP
        AF_INET
        AF_INET6
        AF_PACKET


def list_interfaces():
    cdef ifaddrs* first
    cdef sockaddr_ll* link
    check(getifaddrs(&first), "getifaddrs")
    cdef ifaddrs* entry = first
    interfaces = {}
    try:
        while entry != NULL:
            name = (<bytes>entry.ifa_name).partition(b":")[0]  # eth0:1 is an address of eth0
            is_up = entry.ifa_flags & IFF_UP != 0
            interface = interfaces.setdefault(name, Interface(is_up, b"", []))
            family = 0 if entry.ifa_addr == NULL else entry.ifa_addr.sa_family
            if family == AF_PACKET:
                link = <sockaddr_ll*>entry.ifa_addr
                hardware = (<char*>link.sll_addr)[:link.sll_halen]
                interfaces[name] = interface._replace(hardware_address=hardware)
            elif family in (AF_INET, AF_INET6):
                host, _ = unpack_sockaddr((<char*>entry.ifa_addr)[:16 if family == AF_INET else 28])
                interface.addresses.append(ip_address(host))
            entry = entry.ifa_next
    finally:
        freeifaddrs(first)
    return list(interfaces.values())
