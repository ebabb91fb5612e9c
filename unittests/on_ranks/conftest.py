import os
import re
from pathlib import Path

import pytest


@pytest.fixture
def folder(request):
    """The same new path on every rank."""
    return Path(os.environ["SHARED_FOLDER"], re.sub(r"\W", "_", request.node.name))
