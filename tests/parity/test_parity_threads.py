"""MKL's vector math learns the CPU at its first call. A thread that calls meanwhile may get an 11-bit kernel."""

import os
import subprocess

import pytest
import torch
from support import MODELS, probe, reference_process

ALONE, AMONG_THREADS = 70, 71

# The race is lost in a few runs of a hundred, and only on some CPUs. This shows in every run whether it could be.
SPY = f"""
#include <dlfcn.h>
#include <unistd.h>

extern "C" int mkl_serv_vml_cpu_detect() {{
    auto in_parallel = (int (*)())dlsym(dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD), "omp_in_parallel");
    _exit(in_parallel() ? {AMONG_THREADS} : {ALONE});
}}
"""


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this torch has no MKL")
@pytest.mark.parametrize("program", [probe, reference_process])
def test_the_first_call_of_vector_math_is_made_by_one_thread(tmp_path, program):
    spy = tmp_path / "spy.so"
    subprocess.run(["c++", "-x", "c++", "-shared", "-fPIC", "-o", spy, "-", "-ldl"], input=SPY, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(spy), "OMP_NUM_THREADS": "2"}
    program(MODELS / "minicpmv2_6", "--dump", tmp_path / "dump", env=environment, expect=ALONE)
