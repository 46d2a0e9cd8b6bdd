"""Reads what a server's audit has found."""


def findings(server, model=0):
    return server.status()["models"][model]["audit"]


def finished_audit(server, model=0):
    """The findings, once a round of checks has ended. Only then is its CPU time known."""
    return server.wait_for(lambda: (seen := findings(server, model))["cpu_seconds"] and seen, 300)


def assert_audited_with_no_alarm(server, model=0, may_have_ties=False):
    seen = finished_audit(server, model)
    assert seen["checked"] > 0
    assert (seen["turned_off"], seen["unavailable"]) == ({}, None)
    assert may_have_ties or not any(seen["disagreements"].values())
