"""A real Ray cluster on loopback, in a process that cannot see the folder which it is given."""

import os
import subprocess
import sys

import psutil


class Nodes:
    """A head and one more node, with a CPU each. The second has a GPU in name only."""

    def __init__(self, hidden_folder):
        self.hidden_folder = hidden_folder
        hide = 'mount -t tmpfs none "$0" && exec "$@"'
        self._process = subprocess.Popen(
            ["unshare", "-m", "sh", "-c", hide, hidden_folder, sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd="/",
            # The caller's credentials must reach the nodes through a job.
            env={name: value for name, value in os.environ.items() if "AWS_" not in name or "EC2" in name},
        )
        self.address = self._ask("address")

    def _ask(self, command):
        print(command, file=self._process.stdin, flush=True)
        return next(line for line in self._process.stdout if line.startswith("> "))[2:].strip()

    def lose_node(self):
        """Kills the second node. Returns the pid that its raylet had."""
        return int(self._ask("lose"))

    def add_node(self):
        self._ask("add")

    def close(self):
        everyone = psutil.Process(self._process.pid).children(recursive=True)
        self._process.stdin.close()
        self._process.wait(60)
        for process in psutil.wait_procs(everyone, timeout=2)[1]:
            process.kill()


def raylet_pid():
    """Tells the nodes apart, from within a function."""
    return next(parent.pid for parent in psutil.Process().parents() if parent.name() == "raylet")


def serve():
    from ray.cluster_utils import Cluster

    options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    # By default a lost node is noticed after about 20 s.
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(True, head_node_args={**options, "include_dashboard": False, "_system_config": checks})
    try:
        second = cluster.add_node(**options, num_gpus=1)
        for command in sys.stdin:
            answer = cluster.address
            if command == "lose\n":
                answer = second.all_processes["raylet"][0].process.pid
                cluster.remove_node(second, allow_graceful=False)
            elif command == "add\n":
                second = cluster.add_node(**options, num_gpus=1)
            print(">", answer, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    serve()
