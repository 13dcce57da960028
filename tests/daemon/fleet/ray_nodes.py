"""A Ray cluster on loopback. It prints its address, then obeys JSON lines until its input ends."""

import inspect
import json
import os
import sys

# The first stops Ray from finding its address by aiming a socket at a public DNS server.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and usage statistics off, this server asks three clouds' metadata
# addresses where it is running, and reports that statistics are off.
assert callable(Node.start_api_server)
Node.start_api_server = lambda self, **options: None

NODE = {
    "node_ip_address": "127.0.0.1",
    "num_cpus": 0,
    "resources": {"TPU": 0},  # looking into a TPU asks a metadata address too
    "object_store_memory": 80 << 20,
    "include_log_monitor": False,
}
CHECKS = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 500}
HEAD = {"include_dashboard": False, "no_monitor": True, "_system_config": CHECKS}

has_tokens = "enable_token_auth" in inspect.signature(Cluster).parameters  # the oldest Ray has none
options = {"enable_token_auth": False} if has_tokens else {}
cluster = Cluster(initialize_head=True, head_node_args=NODE | HEAD, **options)
nodes = {"head": cluster.head_node}
try:
    print(cluster.address, flush=True)
    for verb, name, *rest in map(json.loads, sys.stdin):
        if verb == "add":
            model, gpus = rest
            os.environ |= {"NODE": name, "MODEL": model}
            nodes[name] = cluster.add_node(num_gpus=gpus, **NODE)
        elif verb == "kill_raylet":
            nodes[name].kill_raylet()
        else:
            cluster.remove_node(nodes.pop(name), allow_graceful=False)
        print("done", flush=True)
finally:
    cluster.shutdown()
