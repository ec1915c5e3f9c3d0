"""Ways into the product's private objects, for tests that must see them."""

from aiordma._core import control_of, domain_of, state_of
from aiordma._core.pins import Pin


def nic_of(device):
    return domain_of(device).context


def link_of(qp):
    return control_of(qp).link


def driver_qp(qp):
    return control_of(qp).handle.target


def driver_cq(cq):
    return state_of(cq).handle.target


def pins_on(device):
    """How many registrations it has, each QP's own buffers among them, but not the pool's."""
    domain = domain_of(device)
    return len(domain.pins.live) - len(domain.blocks.slabs)


def blocks_of(device):
    return domain_of(device).blocks.pool


def record_pins(monkeypatch):
    """A list that gets the size of each pin made from now on, on any device."""
    sizes, register = [], Pin.register

    def recording(pin, *args, **kwargs):
        sizes.append(pin.nbytes)
        register(pin, *args, **kwargs)

    monkeypatch.setattr(Pin, "register", recording)
    return sizes
