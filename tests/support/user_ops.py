"""What the tests of users' ops share."""

import pytest

from tests.support.paths import ROOT

CLAMP = ROOT / "examples/clamp_scale"


@pytest.fixture(scope="module", autouse=True)
def shared_cache():
    """Import it into a test file. The executor and the core then compile once for all workers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXFORGE_CACHE", str(ROOT / "build/cache"))
        yield
