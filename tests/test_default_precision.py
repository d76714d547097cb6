"""OCTAVO_DTYPE, with which CI runs every test under both default precisions."""

import os

import pytest

from tests.helpers import run_python


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_variable_sets_the_default_of_a_new_process_and_a_config_overrules_it(dtype):
    code = "from mlp_lm import MLPConfig as M; print(M().compute_dtype, M(dtype='float16').compute_dtype)"
    assert run_python("-c", code, env=os.environ | {"OCTAVO_DTYPE": dtype}).stdout.split() == [dtype, "float16"]
