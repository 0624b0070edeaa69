"""Whose share of the cluster a request counts against."""

from kvrelay_common.security import Security


def test_a_caller_is_a_known_key_however_it_is_sent_and_else_a_host():
    security = Security(api_key="one,two")
    as_bearer = security.identify([("authorization", "bearer  one"), ("x-api-key", "made up")], "10.0.0.1").id
    assert as_bearer == security.identify([("x-api-key", "one")], "10.0.0.2").id
    assert as_bearer != security.identify([("x-api-key", "two")], "10.0.0.1").id
    assert "one" not in as_bearer
    assert Security().identify([("x-api-key", "one")], "10.0.0.1").id == "10.0.0.1"
