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
