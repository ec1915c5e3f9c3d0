"""Which of a set's devices are nearest to each of its tensors."""

from collections.abc import Sequence
from typing import Any

from .._core import Device, Place, distance, gpu_under, nodes_of, place_of_gpu, place_of_nic
from ._description import MAX_HOMES
from ._layout import Home

SAMPLES = 3  # the pages of a span that must agree on its NUMA node


def find_homes(
    devices: Sequence[Device], spans: Sequence[tuple[int, int, Any]], span_of: Sequence[int]
) -> tuple[list[Home], list[int]]:
    """`Layout.homes` and `home_of`. It reads sysfs, so it blocks.

    Args:
        spans: The address, the size and the tensors' views of each stretch of pinned memory.
        span_of: Each tensor's span, or -1 if it is empty.
    """
    nics = [place_of_nic(device.name) for device in devices]
    places = [Place()] * len(spans)
    if len({nic.node for nic in nics}) > 1:
        places = _places_in_host([span[:2] for span in spans])
    gpus = [gpu_under(views[0]) for _, _, views in spans]
    of_gpus = {gpu: place_of_gpu(gpu.bus_id) for gpu in set(gpus) if gpu is not None}
    places = [of_gpus[gpu] if gpu else place for gpu, place in zip(gpus, places, strict=True)]
    homes = {
        place: Home(bool(place.pci_path), bytes([distance(place, nic) for nic in nics]))
        for place in dict.fromkeys(places)
    }
    if len(homes) > MAX_HOMES or all(len(set(home.distances)) == 1 for home in homes.values()):
        return [], []
    numbers = {place: number for number, place in enumerate(homes)}
    of_spans = [*map(numbers.__getitem__, places), 0]
    return list(homes.values()), list(map(of_spans.__getitem__, span_of))


def _places_in_host(spans: Sequence[tuple[int, int]]) -> list[Place]:
    nodes = nodes_of(
        [addr + (size - 1) * n // (SAMPLES - 1) for addr, size in spans for n in range(SAMPLES)]
    )
    found = [set(nodes[start : start + SAMPLES]) for start in range(0, len(nodes), SAMPLES)]
    return [Place(one.pop() if len(one) == 1 else None) for one in found]
