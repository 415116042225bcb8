from tests.models.fla_ranks import interpreted_ranks  # noqa: F401
