"""Real datasets that lie beside the repository, where they are available."""

from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
SHARED_CASES = SHARED_DATA.with_name("cases")

requires_shared_data = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="requires the data in ../shared/data"
)
