"""Implicit GEMM on tensor cores: the families that take every valid problem."""
