import pytest


@pytest.fixture(scope="module", autouse=True)
def home_apart(tmp_path_factory):
    """Keeps the jobs from making, or leaning on, the user's own secret."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("ABREAST_SECRET", raising=False)
        yield
