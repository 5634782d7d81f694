"""How weights get from a trainer to the ranks: in buckets, by a process group or by CUDA IPC."""
