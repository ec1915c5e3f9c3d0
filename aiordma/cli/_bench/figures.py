"""A bench's figures as text."""

from .client import Report

SOFTWARE_NOTE = "These figures measure software. They say nothing about an RDMA NIC."


def figures(report: Report) -> list[tuple[str, str, str]]:
    """Each test's name, size and result."""
    from humanfriendly import format_size  # slow to import

    small, bulk = (format_size(n, binary=True) for n in (report.size, report.bulk_size))
    return [
        ("round trip, median", small, f"{report.round_trip_median_us:,.1f} us"),
        ("round trip, p99", small, f"{report.round_trip_p99_us:,.1f} us"),
        ("message rate", small, f"{report.messages_per_second:,.0f} messages/s"),
        ("write bandwidth", bulk, _bandwidth(report.write_bytes_per_second)),
        ("read bandwidth", bulk, _bandwidth(report.read_bytes_per_second)),
    ]


def _bandwidth(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e6:,.1f} MB/s ({bytes_per_second * 8 / 1e9:,.2f} Gbit/s)"
