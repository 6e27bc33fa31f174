"""The backward kernel of a linear resize adds a zero to the element behind its output. Needs a C compiler."""

import ctypes
import subprocess
from pathlib import Path

import torch

import whynan

Path("resize.c").write_text("""
void scatter(const float *g, float *out, int n) {
    for (int i = 0; i < 2 * n - 1; i++) {
        float t = i % 2 * 0.5f;
        out[i / 2] += g[i] * (1 - t);
        out[i / 2 + 1] += g[i] * t;
    }
}
""")
subprocess.run(["cc", "-shared", "-fPIC", "resize.c", "-o", "resize.so"], check=True)
native = ctypes.CDLL("./resize.so")


def backward(gradient):
    out = torch.zeros(5)
    native.scatter(ctypes.c_void_p(gradient.data_ptr()), ctypes.c_void_p(out.data_ptr()), 5)
    return out


print("RESULT", "passed" if whynan.check_kernel(backward, torch.rand(9)).ok else "found")
