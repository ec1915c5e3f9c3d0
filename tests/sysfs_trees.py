"""Made-up sysfs trees, in the kernel's layout."""

# Two sockets. Each line is a device's name or kind, its NUMA node, and its path under /sys/devices.
TWO_SOCKETS = """
mlx5_0 0 pci0000:15/0000:15:01.0/0000:16:00.0/0000:17:00.0/0000:18:00.0
nvidia 0 pci0000:15/0000:15:01.0/0000:16:00.0/0000:17:01.0/0000:1b:00.0
mlx5_1 0 pci0000:15/0000:15:01.0/0000:16:00.0/0000:17:02.0/0000:1c:00.0/0000:1d:00.0/0000:1e:00.0
mlx5_2 0 pci0000:15/0000:15:03.0/0000:20:00.0
mlx5_3 0 pci0000:37/0000:37:01.0/0000:38:00.0/mlx5_core.sf.2
mlx5_4 1 pci0000:97/0000:97:01.0/0000:98:00.0
mlx5_5 1 pci0000:97/0000:97:01.0/0000:98:00.1
amd    1 pci0000:b7/0000:b7:01.0/0000:b8:00.0
aspeed 0 pci0000:00/0000:00:1c.0/0000:02:00.0
"""
# A virtual machine: one flat bus, and no NUMA nodes.
FLAT = """
mlx5_0 -1 pci0000:00/0000:00:05.0
mlx5_1 -1 pci0000:00/0000:00:06.0
nvidia -1 pci0000:00/0000:00:07.0
rxe0   -1 virtual/net/lab0
"""
OTHERS = {
    "nvidia": ("0x10de", "0x030200"),
    "amd": ("0x1002", "0x120000"),
    "aspeed": ("0x1a03", "0x030000"),
}


def make_tree(root, text):
    (root / "bus/pci/devices").mkdir(parents=True)
    for name, node, path in map(str.split, text.strip().splitlines()):
        device = root / "devices" / path
        device.mkdir(parents=True)
        if name not in OTHERS:
            (root / "class/infiniband" / name).mkdir(parents=True)
            (root / "class/infiniband" / name / "device").symlink_to(device)
        if path.startswith("pci"):
            function = device.parent if ".sf." in device.name else device
            vendor, kind = OTHERS.get(name, ("0x15b3", "0x020700"))
            for file, value in ("vendor", vendor), ("class", kind), ("numa_node", node):
                (function / file).write_text(value + "\n")
            (root / "bus/pci/devices" / function.name).symlink_to(function)
    return root
