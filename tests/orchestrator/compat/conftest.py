from tests.support.command import sandloop_fixture  # noqa: F401
