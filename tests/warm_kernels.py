"""A pytest plugin: nbval's kernels are forked from a process that has already imported torch.

Importing takes about ten seconds, which is as long as the rest of a quick chapter. Only other
people's libraries are imported beforehand, so each notebook still meets stapo-edu afresh.
"""

import gc
import multiprocessing
import os
import runpy
import sys
from unittest import mock

import nbval.kernel

PRELOADED = [
    "ipykernel.kernelapp",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "gymnasium",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]


def be_a_kernel(arguments, folder, environment):
    gc.freeze()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["ipykernel_launcher", *arguments]
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    runpy.run_module("ipykernel_launcher", run_name="__main__", alter_sys=True)


class ForkedKernel:
    """As much of a `subprocess.Popen` as jupyter_client uses."""

    stdin = stdout = stderr = None

    def __init__(self, command, *, env, cwd=None, **_):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        arguments = command[command.index("ipykernel_launcher") + 1 :]
        self.process = context.Process(
            target=be_a_kernel, args=(arguments, cwd or os.getcwd(), env)
        )
        self.process.start()
        self.pid, self.kill, self.terminate = (
            self.process.pid,
            self.process.kill,
            self.process.terminate,
        )

    def poll(self):
        return self.process.exitcode

    def wait(self):
        self.process.join()
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def pytest_configure():
    start = nbval.kernel.start_new_kernel

    def start_warm(**options):
        with (
            mock.patch("jupyter_client.provisioning.local_provisioner.launch_kernel", ForkedKernel),
            # The kernel is in our process group, so a signal must go to it alone.
            mock.patch("os.getpgid", return_value=None),
        ):
            return start(**options)

    if sys.platform == "linux":
        nbval.kernel.start_new_kernel = start_warm
