"""Facts about GPUs, and every call that needs a real one."""
