import hashlib
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
launch = runpy.run_path(str(ROOT / "examples" / "launch.py"))


def build_folder(name, *identity):
    """Kept between runs, so that only what changed is compiled."""
    digest = hashlib.sha256(repr((sys.executable, identity)).encode()).hexdigest()[:12]
    return ROOT / "build" / f"{name}-{digest}"


def files_of_tests(names):
    """The paths in unittests/ of test_<name>.py for each of the space-separated names."""
    tests = ROOT / "unittests"
    found = (file.relative_to(tests) for file in tests.rglob("test_*.py"))
    paths = {file.stem: str(file) for file in found if file.parts[0] != "cuda"}
    return [paths[f"test_{name}"] for name in names.split()]
