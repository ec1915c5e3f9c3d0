"""Run a command where Ray can reach no other host: `python tests/with_ray.py COMMAND...`.

By default Ray reports its use, probes a public address, and asks a cloud's metadata service. The
command gets the settings that stop these, and a network namespace that has only loopback. A guest
of the lab has no way out, so there it keeps the network.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ISOLATED = "AIORDMA_RAY_IS_ISOLATED"
# An emulated guest takes minutes to start each of Ray's processes.
PATIENCE = {
    "RAY_agent_register_timeout_ms": "3000000",
    "RAY_gcs_rpc_server_connect_timeout_s": "600",
    "RAY_gcs_server_request_timeout_seconds": "600",
    "RAY_health_check_failure_threshold": "1000",
    "RAY_py_gcs_connect_timeout_s": "600",
    "RAY_raylet_start_wait_time_s": "3000",
    "RAY_rdt_fetch_fail_timeout_milliseconds": "3000000",
    "RAY_worker_register_timeout_seconds": "3000",
}


def run(command):
    if "AIORDMA_LAB" not in os.environ:
        as_root = ["--map-root-user"] if os.geteuid() else []
        then = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
        # When the first process of a PID namespace ends, so do Ray's others.
        namespaces = ["--net", "--pid", "--kill-child", "--mount-proc"]
        command = ["unshare", *as_root, *namespaces, "sh", "-c", then, "sh", *command]
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            ISOLATED: "1",
        }
        if "AIORDMA_LAB" in os.environ:
            settings |= PATIENCE
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `call` kills it
        return subprocess.call(command, env=os.environ | settings)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]) if sys.argv[1:] else __doc__)
