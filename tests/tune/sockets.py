import ipaddress
from contextlib import suppress

import psutil


def addresses_of(processes):
    """Both ends of every open socket. One that listens on all interfaces gives 0.0.0.0 or ::."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                ends = (ipaddress.ip_address(end.ip) for end in (connection.laddr, connection.raddr) if end)
                found.update(getattr(address, "ipv4_mapped", None) or address for address in ends)
    return found
