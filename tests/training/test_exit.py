"""A thread that needs the GIL when a distributed script ends gets it, as gloo's threads must."""

import os
import subprocess
import sys

SCRIPT = """
import atexit
import sys
import threading

import torch.distributed as dist

from pyshard import PartialFC

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
ended, finished = threading.Event(), threading.Event()


def finish():
    ended.wait()
    finished.set()


threading.Thread(target=finish, daemon=True).start()
# The last to be registered is called first.
atexit.register(lambda: print(finished.is_set()))
PartialFC(8, 100)
atexit.register(ended.set)
sys.setswitchinterval(100)  # From here on, nobody takes the GIL by force.
"""


def test_other_threads_get_the_gil_before_python_shuts_down():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert output == "True\n"
