"""What the movers of tensors write: scattered pages of two sizes, and a state dict."""

import numpy as np

from . import Setup

POOL_BYTES = 8 << 20
PAGES = {"small-pages": (256, 1024), "large-pages": (32 << 10, 64)}  # their size and number
WIDTH = 96
BLOCK = [(WIDTH,), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]


class Memory:
    """One end's. Each array is an allocation of its own."""

    def __init__(self, *, is_source: bool) -> None:
        self.pools = {
            test: np.zeros((POOL_BYTES // size, size), np.uint8)
            for test, (size, _) in PAGES.items()
        }
        self.weights = [np.zeros(shape, np.float32) for shape in BLOCK * 6]
        self.arrays = [*self.pools.values(), *self.weights]
        if is_source:
            random = np.random.default_rng(0)
            for array in self.arrays:
                array[:] = random.integers(1, 256, array.shape, np.uint8)


def page_numbers(test: str) -> tuple[np.ndarray, np.ndarray]:
    """Of the source's pages, and of the target's."""
    size, count = PAGES[test]
    random = np.random.default_rng(1)
    here, there = (random.choice(POOL_BYTES // size, count, replace=False) for _ in range(2))
    return here, there


def check_arrival(setup: Setup, target: Memory) -> None:
    """Waits until the client says that it has run each test once."""
    setup.swap()
    source = Memory(is_source=True)
    for test in PAGES:
        here, there = page_numbers(test)
        np.testing.assert_array_equal(target.pools[test][there], source.pools[test][here])
    np.testing.assert_equal(target.weights, source.weights)
    setup.swap()


def ask_for_check(setup: Setup) -> None:
    setup.swap()
    setup.swap()
