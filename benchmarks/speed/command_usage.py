"""Run a command, then print its wall seconds, CPU seconds and peak memory in MB.

A process's peak memory includes that of its parent at the fork, so this script imports little.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start_time = time.perf_counter()
    exit_code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
    wall_s, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
    sys.exit(exit_code)
