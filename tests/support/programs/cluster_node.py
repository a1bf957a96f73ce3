"""One Ray node that asks nothing of any other host: `python cluster_node.py SETTINGS_AS_JSON`. It ends with its input.

`ray start` will not do. Even with the dashboard and usage reporting off, it starts the dashboard's process, which asks
the clouds' metadata services where it is and reports that reporting is off.
"""

import json
import sys

from ray._private.accelerators import get_all_accelerator_resource_names
from ray._private.node import Node
from ray._private.parameter import RayParams


class QuietNode(Node):
    def start_api_server(self, **_):
        pass


settings = json.loads(sys.argv[1])
parameters = RayParams(
    node_ip_address="127.0.0.1",
    num_cpus=0,
    num_gpus=0,
    # One that is given is not looked for, and to find a TPU is to ask a metadata service about it.
    resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
    object_store_memory=80 * 2**20,
    include_dashboard=False,
    include_log_monitor=False,
    no_monitor=True,
    min_worker_port=0,
    max_worker_port=0,
    dashboard_agent_listen_port=0,
    **settings,
)
node = QuietNode(parameters, head="gcs_address" not in settings, shutdown_at_exit=True, spawn_reaper=True)
print(json.dumps({"id": node.node_id, "address": node.gcs_address}), flush=True)
sys.stdin.read()
