import resource
import sys


def peak_bytes():
    """On Linux `ru_maxrss` starts at the parent's, so the process's own figure is read."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
