"""Runs a script with Ray, in a network namespace that has only loopback: offline.py TEMP SCRIPT ...

Ray asks the cloud providers' metadata addresses when it starts, so it starts nowhere else.
"""

import fcntl
import runpy
import socket
import struct
import sys

NOT_ISOLATED = 77
SET_FLAGS, UP = 0x8914, 1

if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(NOT_ISOLATED)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))

    import ray

    _, temporary, *sys.argv = sys.argv
    ray.init(
        num_cpus=3,
        include_dashboard=False,
        object_store_memory=10**8,
        _temp_dir=temporary,
        _node_ip_address="127.0.0.1",
    )
    for _ in range(2):
        runpy.run_path(sys.argv[0], run_name="__main__")
