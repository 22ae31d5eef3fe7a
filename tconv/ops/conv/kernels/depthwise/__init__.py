"""Direct depthwise kernels, which reuse their operands from registers.

They are written one thread at a time. Every tensor is [THREADS, VECTOR], a row for each thread and
a column for each of its channels, and a thread's neighbourhood is a tuple of such tensors. A filter
shift is then a tuple index, and costs nothing.
"""
