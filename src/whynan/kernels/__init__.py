"""Experiments that tell a broken kernel from broken maths."""

from whynan.kernels.check import check_kernel
from whynan.kernels.findings import Finding, KernelCheck
from whynan.kernels.native import judge_native
from whynan.kernels.verdict import judge_operator

__all__ = ["Finding", "KernelCheck", "check_kernel", "judge_native", "judge_operator"]
