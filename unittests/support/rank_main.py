"""Runs the named files of this folder with pytest. Every rank runs the same tests in step."""

import sys
from pathlib import Path

import paddle.distributed as dist
import pytest

if __name__ == "__main__":
    dist.init_parallel_env()
    files = [str(Path(__file__).with_name(name)) for name in sys.argv[1:]]
    sys.exit(
        pytest.main(["-xq", "--disable-warnings", "--tb=short", "-p", "no:cacheprovider", *files])
    )
