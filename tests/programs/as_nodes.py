"""python as_nodes.py PORT SCRIPT ARGS: runs a script for torchrun as two nodes with one rank each.

The script then finds a GPU for each of its node's ranks, and chooses NCCL by itself, even if there is only one GPU.
"""

import os
import subprocess
import sys

port, *command = sys.argv[1:]
job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
job |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
nodes = [
    subprocess.Popen([sys.executable, *command], env=os.environ | job | {"RANK": rank, "NCCL_HOSTID": f"node-{rank}"})
    for rank in "01"
]
sys.exit(any([node.wait() for node in nodes]))  # noqa: C419 - it waits for both
