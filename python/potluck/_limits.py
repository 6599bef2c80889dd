"""How much of this host the process may use. A scheduler or a container often grants only a part.

`cpus()` is what the calling thread's affinity and the cgroups' quotas allow, rounded down and at
least 1. `memory_bytes()` is the host's memory or the cgroups' lowest limit. Both read cgroup v1
and v2, include the groups above the process's own, and look again at each call.
"""

from potluck._native import cpus, memory_bytes

__all__ = ["cpus", "memory_bytes"]
